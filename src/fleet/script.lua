-- Applies one proxy's batch atomically. wire.rs describes the arguments and the reply.
--
-- It repeats only as much of each algorithm as it takes to count. Waits, quotas and headers are
-- worked out in Rust, from snapshots: lists of times and amounts that would rebuild a counter.

local TAKE, FORCE, ADD, GIVE_BACK, RENEW = 1, 2, 3, 4, 6
local LIMIT, BAN, STRIKES, UNSETTLED = 0, 1, 2, 3
local SLOT_LIFE, LEASE_LIFE, MAX_USED, END_OF_TIME = 25000, 2000, 4e15, 2 ^ 42 - 1
local RECORD, RECORD_SIZE = '<dd', 16
local floor, ceil, min, max, call = math.floor, math.ceil, math.min, math.max, redis.call

if ARGV[1] ~= '0' then call('SELECT', ARGV[1]) end
local clock = call('TIME')
local now = clock[1] * 1000 + floor(clock[2] / 1000)

---@class State What a key holds, as these five values in MessagePack.
---@field at integer The end of a window, or the time of a bucket or of a log's newest record
---@field used integer
---@field extra integer The previous window's count, or a bucket's parts of a token
---@field log string Records of a time and an amount
---@field holdings integer[] An id, an amount and an expiry for each lease or holder of slots

---@class Line
---@field state State
---@field kind Kind
---@field role integer
---@field limit integer
---@field capacity integer
---@field span integer
---@field setting integer A window's phase (-1 for the first request), a log's merge span, or a bucket's longest delay
---@field amount integer
---@field mark integer

---@class Kind
---@field advance fun(line: Line, state: State) Brings the state up to now
---@field used fun(line: Line, state: State): integer
---@field add fun(line: Line, state: State, amount: integer)
---@field give_back fun(line: Line, state: State, amount: integer, mark: integer)
---@field expires fun(line: Line, state: State): integer
---@field snapshot fun(line: Line, state: State): integer ...

local reply, reply_size ---@type integer[], integer

---@param number integer
local function say(number)
  reply_size = reply_size + 1
  reply[reply_size] = number
end

---The quotient and remainder of a * b / c, exact even where a * b is too large for a double.
---@type fun(a: integer, b: integer, c: integer): integer, integer
local function scale(a, b, c)
  local quotient, remainder = 0, a * b
  if remainder >= 2 ^ 52 then
    quotient, remainder = scale(floor(a / 65536), b, c)
    quotient, remainder = quotient * 65536, remainder * 65536 + a % 65536 * b
  end
  local more = floor(remainder / c)
  return quotient + more, remainder - more * c
end

---@type fun(line: Line, state: State): integer
local function held(_, state)
  local total = 0
  for i = 2, #state.holdings, 3 do total = total + state.holdings[i] end
  return total
end

---@type fun(line: Line, state: State): integer
local function last_lapse(_, state)
  local last = 0
  for i = 3, #state.holdings, 3 do last = max(last, state.holdings[i]) end
  return last
end

---Changes what one id holds, drops what has lapsed, and returns what the id held before.
---@type fun(state: State, id: integer, change: integer, lapses: integer?): integer
local function hold(state, id, change, lapses)
  local old, new, before = state.holdings, {}, 0
  for i = 1, #old, 3 do
    if old[i + 2] > now and old[i] == id then
      before, lapses = old[i + 1], lapses or old[i + 2]
    elseif old[i + 2] > now then
      new[#new + 1], new[#new + 2], new[#new + 3] = old[i], old[i + 1], old[i + 2]
    end
  end
  if before + change > 0 then new[#new + 1], new[#new + 2], new[#new + 3] = id, before + change, lapses end
  state.holdings = new
  return before
end

---@type fun(line: Line, state: State): integer
local function count(_, state) return state.used end

---@type fun(line: Line, state: State, amount: integer)
local function count_up(_, state, amount) state.used = min(state.used + amount, MAX_USED) end

---@type Kind
local fixed_window = {
  advance = function(line, state)
    if now >= state.at or state.used == 0 then
      local gone = line.setting < 0 and 0 or (now + line.setting) % line.span
      state.at, state.used = now + line.span - gone, 0
      if state.holdings[1] then state.holdings = {} end
    end
  end,
  used = count,
  add = count_up,
  give_back = function(_, state, amount, mark)
    if mark == state.at then state.used = max(state.used - amount, 0) end
  end,
  expires = function(_, state) return state.used > 0 and state.at or 0 end,
  snapshot = function(line, state) return state.at - (line.setting < 0 and line.span or 1), state.used end,
}

---@type Kind
local sliding_counter = {
  advance = function(line, state)
    if now >= state.at then
      state.extra = now < state.at + line.span and state.used or 0
      state.at, state.used, state.holdings = now + line.span - now % line.span, 0, {}
    end
  end,
  used = function(line, state) return state.used + scale(state.extra, min(state.at - now, line.span), line.span) end,
  add = count_up,
  give_back = function(line, state, amount, mark)
    if mark == state.at then
      state.used = max(state.used - amount, 0)
    elseif mark == state.at - line.span then
      state.extra = max(state.extra - amount, 0)
    end
  end,
  expires = function(line, state) return state.used + state.extra > 0 and state.at + line.span or 0 end,
  snapshot = function(line, state) return state.at - line.span - 1, state.extra, state.at - 1, state.used end,
}

---@type fun(line: Line, state: State, tokens: integer, parts: integer)
local function refill(line, state, tokens, parts)
  state.used, state.extra = state.used - tokens, state.extra - parts
  if state.extra < 0 then state.used, state.extra = state.used - 1, state.extra + line.span end
  if state.used < 0 then state.used, state.extra = 0, 0 end
end

---@type Kind
local bucket = {
  advance = function(line, state)
    if now <= state.at then return end
    if state.at > 0 then refill(line, state, scale(line.limit, now - state.at, line.span)) end
    state.at = now
    -- Leased tokens may not have been spent yet, so the refill cannot make up for them.
    local leased = held(line, state)
    if state.used < leased then state.used, state.extra = leased, 0 end
    if leased > 0 then hold(state, -1, 0) end
  end,
  used = function(_, state) return state.used + min(state.extra, 1) end,
  add = count_up,
  give_back = function(line, state, amount, full_at)
    local tokens, parts = scale(line.limit, max(full_at - state.at, 0), line.span)
    if tokens >= amount then tokens, parts = amount, 0 end
    refill(line, state, tokens, parts)
  end,
  expires = function(line, state)
    return max(state.at, last_lapse(line, state)) + ceil((state.used * line.span + state.extra) / line.limit)
  end,
  snapshot = function(_, state) return state.at, state.used, state.at, state.extra end,
}

---@type Kind
local sliding_log = {
  advance = function(line, state)
    local start, oldest = 1, max(now, state.at) - line.span
    while start < #state.log do
      local time, amount = struct.unpack(RECORD, state.log, start)
      if time >= oldest then break end
      start, state.used = start + RECORD_SIZE, max(state.used - amount, 0)
    end
    if start > 1 then state.log = state.log:sub(start) end
  end,
  used = count,
  add = function(line, state, amount)
    if amount == 0 then return end
    count_up(line, state, amount)
    local time, log = max(now, state.at), state.log
    if #log > 0 and floor(time / line.setting) == floor(state.at / line.setting) then
      amount = amount + select(2, struct.unpack(RECORD, log, #log - RECORD_SIZE + 1))
      log = log:sub(1, -RECORD_SIZE - 1)
    end
    state.at, state.log = time, log .. struct.pack(RECORD, time, amount)
  end,
  give_back = function(line, state, amount, added_at)
    local log, start = state.log, #state.log + 1
    while start > 1 and struct.unpack(RECORD, log, start - RECORD_SIZE) >= added_at do start = start - RECORD_SIZE end
    if start > #log or added_at + line.span < max(now, state.at) then return end
    local time, had = struct.unpack(RECORD, log, start)
    local record = had > amount and struct.pack(RECORD, time, had - amount) or ''
    log = log:sub(1, start - 1) .. record .. log:sub(start + RECORD_SIZE)
    state.used, state.log = max(state.used - min(had, amount), 0), log
    state.at = #log > 0 and struct.unpack(RECORD, log, #log - RECORD_SIZE + 1) or 0
  end,
  expires = function(line, state) return #state.log > 0 and state.at + line.span + 1 or 0 end,
  -- The oldest record, those that must go before this line fits, and the rest.
  snapshot = function(line, state)
    if #state.log == 0 then return end
    local oldest, first, start = struct.unpack(RECORD, state.log)
    local time, left = oldest, state.used - first
    while left + line.amount > line.capacity and start < #state.log do
      local amount
      time, amount, start = struct.unpack(RECORD, state.log, start)
      left = left - amount
    end
    return oldest, first, time, state.used - first - left, state.at, left
  end,
}

---@type Kind
local slots = {
  advance = function(_, state) hold(state, -1, 0) end,
  used = held,
  add = function(line, state, amount) hold(state, line.mark, amount, now + SLOT_LIFE) end,
  give_back = function(_, state, amount, holder) hold(state, holder, -amount) end,
  expires = last_lapse,
  snapshot = function(line, state) return now, held(line, state) end,
}

local kinds = { fixed_window, sliding_log, sliding_counter, bucket, bucket, slots }

---@type fun(line: Line): integer
local function used(line) return line.kind.used(line, line.state) end

---@type fun(line: Line, slack: integer): boolean
local function fits(line, slack)
  if line.capacity == 0 or line.amount > line.capacity then return false end
  local over = used(line) - slack + line.amount - line.capacity
  if over <= 0 or line.kind ~= bucket then return over <= 0 end
  local tokens, parts = scale(line.limit, line.setting, line.span)
  return over <= tokens or over == tokens + 1 and line.state.extra > 0 and line.state.extra <= parts
end

local states, changed = {}, {} ---@type table<string, State>, table<string, Line>

---@type fun(line: Line, amount: integer)
local function add(line, amount)
  line.kind.add(line, line.state, amount)
  changed[line.key] = line
end

---@type fun(line: Line, amount: integer, mark: integer)
local function give_back(line, amount, mark)
  line.kind.give_back(line, line.state, amount, mark)
  changed[line.key] = line
end

---@param lines Line[] One client's, which have rejected a request
local function strike(lines)
  local by_role, deserved = {}, false
  for _, line in ipairs(lines) do by_role[line.role] = line end
  local ban, strikes, unsettled = by_role[BAN], by_role[STRIKES], by_role[UNSETTLED]
  if not ban or used(ban) > 0 then return end
  for _, line in ipairs(lines) do
    local slack = unsettled and line.kind ~= slots and used(unsettled) or 0
    deserved = deserved or line.role == LIMIT and not fits(line, slack)
  end
  if not deserved then return end
  add(strikes, 1)
  if used(strikes) >= strikes.limit then
    strikes.state.used, strikes.state.log = 0, ''
    add(ban, 1)
  end
end

---Grants up to half of what is left, and of the 1% that the fleet may hold unspent.
---@type fun(lines: Line[], id: integer, wanted: integer): integer
local function lease(lines, id, wanted)
  for _, line in ipairs(lines) do
    hold(line.state, -1, 0)
    local spare = floor(min(line.limit, line.capacity) / 100) - held(line, line.state)
    wanted = min(wanted, ceil(spare / 2), floor((line.capacity - used(line)) / 2))
  end
  if wanted <= 0 then return 0 end
  for _, line in ipairs(lines) do
    add(line, wanted)
    hold(line.state, id, wanted, now + LEASE_LIFE)
  end
  return wanted
end

---@type fun(groups: Line[][], admitted: boolean)
local function take(groups, admitted)
  local all_fit = true
  for _, lines in ipairs(groups) do
    for _, line in ipairs(lines) do
      local snapshot = { line.kind.snapshot(line, line.state) }
      say(#snapshot / 2)
      for i = 1, #snapshot do say(max(snapshot[i], 0)) end
      all_fit = all_fit and (line.role > BAN or fits(line, 0))
    end
  end
  admitted = admitted or all_fit
  say(admitted and 1 or 0)
  for _, lines in ipairs(groups) do
    if admitted then
      for _, line in ipairs(lines) do
        if line.role == LIMIT or line.role == UNSETTLED then add(line, line.amount) end
      end
    else
      strike(lines)
    end
    say(admitted and lines.wanted > 0 and lease(lines, lines.lease, lines.wanted) or 0)
  end
end

---A damaged key counts as absent, so that it cannot fail every batch that it is in.
---@type fun(key: string): State?
local function load_state(key)
  local was_read, stored = pcall(call, 'GET', key)
  if not was_read then
    if (stored.err or stored):find('WRONGTYPE') then return end
    error(stored)
  end
  if type(stored) ~= 'string' then return end
  local ok, at, total, extra, log, holdings = pcall(cmsgpack.unpack, stored)
  ok = ok and type(at) == 'number' and type(total) == 'number' and type(extra) == 'number'
    and type(log) == 'string' and #log % RECORD_SIZE == 0 and type(holdings) == 'table' and #holdings % 3 == 0
  for i = 1, ok and #holdings or 0 do ok = ok and type(holdings[i]) == 'number' end
  if ok then return { at = at, used = total, extra = extra, log = log, holdings = holdings } end
end

local keys_read = 0

---@type fun(numbers: integer[], i: integer): Line
local function read_line(numbers, i)
  keys_read = keys_read + 1
  local key = KEYS[keys_read]
  local state = states[key]
  if not state then
    state = load_state(key) or { at = 0, used = 0, extra = 0, log = '', holdings = {} }
    states[key] = state
  end
  local line = {
    key = key, state = state, kind = kinds[numbers[i]], role = numbers[i + 1], limit = max(numbers[i + 2], 1),
    capacity = numbers[i + 3], span = numbers[i + 4], setting = numbers[i + 5] - 1, amount = numbers[i + 6],
    mark = numbers[i + 7],
  }
  line.kind.advance(line, state)
  return line
end

---@type fun(verb: integer, lines: Line[])
local function adjust(verb, lines)
  for _, line in ipairs(lines) do
    if verb == ADD then
      add(line, line.amount)
    elseif verb == GIVE_BACK then
      give_back(line, line.amount, line.mark)
    elseif verb == RENEW then
      add(line, max(line.amount - hold(line.state, line.mark, 0), 0))
    else
      -- A lease that has lapsed, or ended with its window, counts as spent.
      local unspent = min(hold(line.state, lines.lease, -MAX_USED), line.amount)
      line.state.used, changed[line.key] = max(line.state.used - unspent, 0), line
    end
  end
end

local replies = { now }
for message = 2, #ARGV do
  local numbers, i = cmsgpack.unpack(ARGV[message]), 1
  reply, reply_size = {}, 0
  while numbers[i] do
    local verb, groups = numbers[i], {}
    i = i + 2
    for group = 1, numbers[i - 1] do
      local lines, size = { lease = numbers[i], wanted = numbers[i + 1] }, numbers[i + 2]
      for line = 1, size do lines[line] = read_line(numbers, i + line * 8 - 5) end
      groups[group], i = lines, i + 3 + size * 8
    end
    if verb == TAKE or verb == FORCE then take(groups, verb == FORCE) else adjust(verb, groups[1]) end
  end
  replies[message] = cmsgpack.pack(reply)
end

for key, line in pairs(changed) do
  local state = line.state
  local life = min(line.kind.expires(line, state), END_OF_TIME) - now
  if life > 0 then
    call('SET', key, cmsgpack.pack(state.at, state.used, state.extra, state.log, state.holdings), 'PX', string.format('%d', life))
  else
    call('DEL', key)
  end
end
return replies
