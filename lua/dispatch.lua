-- Runs what first.lua and second.lua have left of a batch. Each operation fails alone.
--
-- KEYS: one hash an operation. Undeclared ones come at the end of ARGV instead.
-- ARGV: the mode (see internal/wire/call.go), the sender's clock, the prefix,
--       "pid host", what primary.lua needs, and the sender's time of day in ms;
--       then an owner and its terms for each operation.
-- The reply has one entry an operation: a code, an array that starts with
-- one, or an error's text. The report of primary.lua, if any, comes last.

-- "verb ms weight shape flags", then for the terms that need them
-- " seq depth other base channel label". A star in the base or the channel stands for the key.
local function parse(text)
  local verb, ms, weight, shape, flags, more = match(text, '^(%a+) (%d+) (%d+) (%S+) (%S+)()')
  local terms = {
    ms = ms, ttl = tonumber(ms), weight = weight, shape = shape, claim = weight .. ' ' .. shape, label = '', other = '',
    first = flags:find('1'), queue = flags:find('q'), fenced = flags:find('f'),
    tombstone = flags:find('t'), announce = flags:find('a'), exact = flags:find('e'),
    downgraded = flags:find('d'),
  }
  if more <= #text then
    local pattern
    terms.seq, terms.depth, terms.other, pattern, terms.channel, terms.label = match(text, '^ (%d+) (%d+) (%S*) (%S*) (%S*) (.*)$', more)
    terms.redisson = pattern ~= ''
    terms.before, terms.after = match(pattern, '^(.*)%*(.*)$')
  end
  if shape == PLAIN then
    terms.run = use(plainKey)[verb]
    return terms
  end
  terms.layout = layoutOf(terms)
  terms.run = verbs[verb] or use(manage)[verb] or use(latch)[verb] or use(record)[verb]
  if terms.downgraded then
    terms.run = use(manage).downgrading(terms.run)
  end
  return terms
end

local parsed = {}
local function run(i)
  local text = ARGV[HEADER + 2 * i]
  t = parsed[text]
  if not t then
    t = parse(text)
    parsed[text] = t
  end
  key, owner = keys[keysAt + i], ARGV[HEADER - 1 + 2 * i]
  base = t.redisson and t.before .. key .. t.after or key
  if t.layout then
    queueKey, sharesKey = base .. ':queue', base .. ':shares'
  end
  return attempt(t.run, key)
end

for i = 1, count do
  local reply = replies[i] or run(i)
  -- go-redis leaves a demoted server only when it sees this error itself.
  if type(reply) == 'string' and reply:find('READONLY') then
    return redis.error_reply("READONLY You can't write against a read only replica.")
  end
  replies[i] = reply
end

replies[count + 1] = report
return replies
