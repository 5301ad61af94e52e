-- Runs Redis scripts for lua.go, with which it talks RESP2.
--   In   {digest, the text or '', the number of keys, keys..., arguments...}
--   Out  "call" and a command, whose reply then comes in; or "return" and the result
-- A float is written as Lua prints it, such as 1000.0, in arguments and in results.
-- So a script passes only if it keeps integers where integers are due.
assert(_VERSION == 'Lua 5.4', _VERSION)

local function read()
  local line = io.read('l') or os.exit(0)
  local kind, text = line:sub(1, 1), line:sub(2, -2)
  if kind == '+' then
    return { ok = text }
  elseif kind == '-' then
    return { err = text }
  end
  local n = tonumber(text)
  if kind == ':' then
    return n
  elseif n < 0 then
    return false
  elseif kind == '$' then
    return io.read(n + 2):sub(1, n)
  end
  local list = {}
  for i = 1, n do
    list[i] = read()
  end
  return list
end

local function encode(value)
  if not value then
    return '$-1\r\n'
  elseif value == true or math.type(value) == 'integer' then
    return ':' .. (value == true and 1 or value) .. '\r\n'
  elseif type(value) ~= 'table' then
    return '$' .. #tostring(value) .. '\r\n' .. value .. '\r\n'
  elseif value.err or value.ok then
    return (value.err and '-' or '+') .. (value.err or value.ok):gsub('[\r\n]', ' ') .. '\r\n'
  end
  local parts = {}
  for i, item in ipairs(value) do
    parts[i] = encode(item)
  end
  return '*' .. #parts .. '\r\n' .. table.concat(parts)
end

local function send(kind, value)
  io.write('+', kind, '\r\n', encode(value)):flush()
end

local redis = {}

function redis.error_reply(text)
  return { err = text }
end

function redis.pcall(...)
  local command = table.pack(...)
  for i = 1, command.n do
    assert(type(command[i]) == 'string' or type(command[i]) == 'number', 'an argument is no string or number')
    command[i] = tostring(command[i])
  end
  send('call', command)
  return read()
end

function redis.call(...)
  local reply = redis.pcall(...)
  return type(reply) == 'table' and reply.err and error(reply) or reply
end

-- As on a server, a script may neither create a global nor read one that is missing.
local globals = setmetatable({ redis = redis, KEYS = {}, ARGV = {} }, {
  __index = function(_, name)
    return _G[name] or error('no global ' .. name, 2)
  end,
  __newindex = function(_, name)
    error('new global ' .. name, 2)
  end,
})

local scripts = {}
local function run(request)
  local digest, text, keys = request[1], request[2], tonumber(request[3])
  if text ~= '' then
    scripts[digest] = assert(load(text, '@user_script', 't', globals))
  end
  if not scripts[digest] then
    return { err = 'NOSCRIPT No matching script.' }
  end
  globals.KEYS, globals.ARGV = table.move(request, 4, 3 + keys, 1, {}), table.move(request, 4 + keys, #request, 1, {})
  return scripts[digest]()
end

while true do
  local ok, result = pcall(run, read())
  send('return', (ok or type(result) == 'table') and result or not ok and { err = 'ERR ' .. result })
end
