-- The verbs with which internal/primary keeps a server's record.
local function record()
  local r = {}

  -- look: does nothing. It is sent for the report that comes with it.
  --   Replies  OK
  function r.look()
    return OK
  end

  -- record: replaces the record, if the server and the record are those that the
  -- client saw. The report then shows the new state.
  --   Terms    other as keep, start or end, for the grace;
  --            label as "<old record>\n<new record>\n<key>"
  --   Keys     the record, and <record>:grace
  --   Replies  OK, or GONE if either has changed
  function r.record()
    local from, to, name = match(t.label, '^(.-)\n(.-)\n(.*)$')
    local id = match(call('info', 'replication'), 'master_replid:(%x+)')
    if match(to, '^%x+') ~= id or (call('get', name) or '') ~= from then
      return GONE
    end
    -- The grace comes first, so that a failure cannot leave the server open without one.
    if t.other == 'start' then
      call('set', name .. ':grace', '', 'px', GRACE)
    elseif t.other == 'end' then
      call('del', name .. ':grace')
    end
    call('set', name, to)
    observe()
    return OK
  end

  return r
end

