-- Goes before the script, in place of its `redis.call`: the time is the last argument, and keys
-- expire by that. Every command but TIME still runs as the script wrote it.
local virtual_now = tonumber(table.remove(ARGV))

local function virtual_call(command, key, ...)
  if command == 'TIME' then return { math.floor(virtual_now / 1000), virtual_now % 1000 * 1000 } end
  if command == 'SELECT' then return redis.call(command, key) end
  local expires = redis.call('HGET', 'expiries', key)
  if expires and tonumber(expires) < virtual_now then redis.call('DEL', key) end
  local reply = redis.call(command, key, ...)
  if command == 'SET' then
    local _, option, life = ...
    assert(option == 'PX', 'a key was written without an expiry')
    redis.call('PERSIST', key)
    redis.call('HSET', 'expiries', key, string.format('%d', virtual_now + life))
  else
    assert(command == 'GET' or command == 'DEL', command .. ' is not on virtual time')
  end
  return reply
end

