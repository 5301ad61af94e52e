-- Runs what plain.lua has left of a batch. Each operation fails alone.
--
-- KEYS: one hash an operation.
-- ARGV: the mode (see internal/store/encode.go), the sender's clock, the prefix, "pid host";
--       then an owner and its terms an operation.
-- The reply has one entry an operation: a code, an array that starts with
-- one, or an error's text. The report on replication comes last.

-- "verb ms weight shape flags", then for the terms that need them
-- " seq depth other #base #channel " and the base, the channel and the label.
local function parse(text)
  local verb, ms, weight, shape, flags, more = match(text, '^(%a+) (%d+) (%d+) (%S+) (%S+)()')
  local terms = {
    ms = ms, ttl = tonumber(ms), weight = weight, shape = shape, label = '',
    first = flags:find('1'), queue = flags:find('q'), fenced = flags:find('f'),
    tombstone = flags:find('t'), announce = flags:find('a'),
  }
  if more <= #text then
    local baseSize, channelSize, at
    terms.seq, terms.depth, terms.other, baseSize, channelSize, at = match(text, '^ (%d+) (%d+) (%S*) (%d+) (%d+) ()', more)
    local channelAt = at + baseSize
    local labelAt = channelAt + channelSize
    terms.label = text:sub(labelAt)
    if channelAt > at then
      terms.redisson, terms.base, terms.channel = true, text:sub(at, channelAt - 1), text:sub(channelAt, labelAt - 1)
    end
  end
  terms.layout = layoutOf(terms)
  terms.run = verbs[verb] or use(manage)[verb] or use(latch)[verb]
  return terms
end

local function failure(err)
  return type(err) == 'table' and err.err or tostring(err)
end

local parsed = {}
local function run(i)
  local text = ARGV[4 + 2 * i]
  t = parsed[text]
  if not t then
    t = parse(text)
    parsed[text] = t
  end
  key, owner = KEYS[i], ARGV[3 + 2 * i]
  base = t.base or key
  queueKey, sharesKey = base .. ':queue', base .. ':shares'
  local ok, reply = pcall(t.run)
  return ok and reply or failure(reply)
end

for i = 1, #replies do
  local reply = replies[i] or run(i)
  -- go-redis leaves a demoted server only when it sees this error itself.
  if type(reply) == 'string' and reply:find('READONLY') then
    return redis.error_reply("READONLY You can't write against a read only replica.")
  end
  replies[i] = reply
end

if ARGV[1] == '1' or ARGV[1] == '3' then
  local ok, report = pcall(use(replicas).report, ARGV[1] == '3')
  replies[#replies + 1] = ok and report or 'denied ' .. failure(report)
end
return replies
