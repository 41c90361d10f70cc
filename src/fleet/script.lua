-- Applies one proxy's batch atomically. wire.rs describes the arguments and the reply, and
-- defines SLOT_LIFE, RECEIPT_LIFE, MAX_USED and END_OF_TIME in a line before this one.
--
-- It repeats only as much of each algorithm as it takes to count. Waits, quotas and headers are
-- worked out in Rust, from snapshots: lists of times and amounts that would rebuild a counter.

local TAKE, FORCE, ADD, REFUND, RENEW, LATE_CHARGE = 1, 2, 3, 4, 6, 7
local LIMIT, BAN, STRIKES, UNSETTLED = 0, 1, 2, 3
local LEASE_LIFE = 2000
local RECORD, RECORD_SIZE = '<dd', 16
local LOW_WATER, LOW_WATER_SIZE, MAX_LOW_WATER_MARKS = '<dddd', 32, 256
local floor, ceil, min, max, call = math.floor, math.ceil, math.min, math.max, redis.call

if ARGV[1] ~= '0' then call('SELECT', ARGV[1]) end
local clock = call('TIME')
local now = clock[1] * 1000 + floor(clock[2] / 1000)

---@class State What a key holds, as these five values in MessagePack.
---@field at integer The end of a window, or the time of a bucket or of a log's newest record
---@field used integer
---@field extra integer The previous window's count, or a bucket's parts of a token
---@field log string A log's records of a time and an amount, or a bucket's low-water marks
---@field holdings integer[] An id, an amount and an expiry for each lease or holder of slots

---@class Charge
---@field state State
---@field kind Kind
---@field role integer
---@field limit integer
---@field capacity integer
---@field span integer
---@field setting integer A window's phase (-1 for the first request), a log's merge span, or a bucket's longest delay
---@field amount integer
---@field token integer
---@field is_refundable boolean

---@class Kind
---@field advance fun(charge: Charge, state: State) Brings the state up to now
---@field used fun(charge: Charge, state: State): integer
---@field add fun(charge: Charge, state: State, amount: integer)
---@field add_late fun(charge: Charge, state: State, amount: integer) Adds what a proxy allowed at the charge's token
---@field refund fun(charge: Charge, state: State, amount: integer, token: integer)
---@field expires fun(charge: Charge, state: State): integer
---@field snapshot fun(charge: Charge, state: State, wanted: integer): integer ...

local reply, reply_size ---@type integer[], integer

---@param number integer
local function say(number)
  reply_size = reply_size + 1
  reply[reply_size] = number
end

---Anything that is not a number in range, such as NaN, becomes one.
---@type fun(number: number, most: integer): integer
local function clamp(number, most)
  if number >= most then return most end
  return number >= 0 and number - number % 1 or 0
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

---@type fun(charge: Charge, state: State): integer
local function held(_, state)
  local total = 0
  for i = 2, #state.holdings, 3 do total = min(total + state.holdings[i], MAX_USED) end
  return total
end

---@type fun(charge: Charge, state: State): integer
local function last_expiry(_, state)
  local last = 0
  for i = 3, #state.holdings, 3 do last = max(last, state.holdings[i]) end
  return last
end

---Changes what one id holds, drops what has expired, and returns what the id held before.
---@type fun(state: State, id: integer, change: integer, expires: integer?): integer
local function hold(state, id, change, expires)
  local old, new, before = state.holdings, {}, 0
  for i = 1, #old, 3 do
    if old[i + 2] > now and old[i] == id then
      before, expires = old[i + 1], expires or old[i + 2]
    elseif old[i + 2] > now then
      new[#new + 1], new[#new + 2], new[#new + 3] = old[i], old[i + 1], old[i + 2]
    end
  end
  local after = min(before + change, MAX_USED)
  if after > 0 then new[#new + 1], new[#new + 2], new[#new + 3] = id, after, expires end
  state.holdings = new
  return before
end

---@type fun(charge: Charge, state: State): integer
local function count(_, state) return state.used end

---@type fun(charge: Charge, state: State, amount: integer)
local function count_up(_, state, amount) state.used = min(state.used + amount, MAX_USED) end

---@type Kind
local fixed_window = {
  advance = function(charge, state)
    if now >= state.at or state.used == 0 then
      local gone = charge.setting < 0 and 0 or (now + charge.setting) % charge.span
      state.at, state.used = now + charge.span - gone, 0
      if state.holdings[1] then state.holdings = {} end
    end
  end,
  used = count,
  add = count_up,
  add_late = function(charge, state, amount)
    if charge.token <= now then return end
    if charge.setting < 0 and state.used == 0 then state.at = min(state.at, charge.token) end
    count_up(charge, state, amount)
  end,
  refund = function(_, state, amount, token)
    if token == state.at then state.used = max(state.used - amount, 0) end
  end,
  expires = function(_, state) return state.used > 0 and state.at or 0 end,
  snapshot = function(_, state) return state.at - 1, state.used end,
}

---@type Kind
local sliding_counter = {
  advance = function(charge, state)
    if now >= state.at then
      state.extra = now < state.at + charge.span and state.used or 0
      state.at, state.used, state.holdings = now + charge.span - now % charge.span, 0, {}
    end
  end,
  used = function(charge, state) return state.used + scale(state.extra, min(state.at - now, charge.span), charge.span) end,
  add = count_up,
  add_late = function(charge, state, amount)
    if charge.token > now then
      count_up(charge, state, amount)
    elseif charge.token + charge.span > now then
      state.extra = max(state.extra, min(state.extra + amount, charge.capacity))
    end
  end,
  refund = function(charge, state, amount, token)
    if token == state.at then
      state.used = max(state.used - amount, 0)
    elseif token == state.at - charge.span then
      state.extra = max(state.extra - amount, 0)
    end
  end,
  expires = function(charge, state) return state.used + state.extra > 0 and state.at + charge.span or 0 end,
  snapshot = function(charge, state) return state.at - charge.span - 1, state.extra, state.at - 1, state.used end,
}

---A bucket's amounts are tokens and parts of a token. The difference is never below zero.
---@type fun(charge: Charge, tokens: integer, parts: integer, less_tokens: integer, less_parts: integer): integer, integer
local function subtract(charge, tokens, parts, less_tokens, less_parts)
  tokens, parts = tokens - less_tokens, parts - less_parts
  if parts < 0 then tokens, parts = tokens - 1, parts + charge.span end
  if tokens < 0 then return 0, 0 end
  return tokens, parts
end

---@type fun(tokens: integer, parts: integer, other_tokens: integer, other_parts: integer): boolean
local function is_less(tokens, parts, other_tokens, other_parts)
  return tokens < other_tokens or tokens == other_tokens and parts < other_parts
end

---The low-water mark that ends at `stop`: its start, tokens and parts. bucket.rs explains the marks.
---@type fun(marks: string, stop: integer): integer, integer, integer
local function low_water(marks, stop)
  if stop < LOW_WATER_SIZE then return 0, 0, 0 end
  local since, tokens, parts = struct.unpack(LOW_WATER, marks, stop - LOW_WATER_SIZE + 1)
  return since, clamp(tokens, MAX_USED), clamp(parts, MAX_USED)
end

---@type fun(marks: string, tokens: integer, parts: integer): string
local function lower_to(marks, tokens, parts)
  local stop, since = #marks, nil
  while stop >= LOW_WATER_SIZE do
    local start, low_tokens, low_parts = low_water(marks, stop)
    if is_less(low_tokens, low_parts, tokens, parts) then break end
    stop, since = stop - LOW_WATER_SIZE, start
  end
  if not since then return marks end
  return marks:sub(1, stop) .. (tokens + parts > 0 and struct.pack(LOW_WATER, since, tokens, parts, 0) or '')
end

---@type fun(charge: Charge, state: State, amount: integer)
local function take_tokens(charge, state, amount)
  count_up(charge, state, amount)
  if state.used == MAX_USED then state.extra = 0 end
  if not charge.is_refundable or amount == 0 then return end
  local marks = state.log
  if low_water(marks, #marks) == state.at then marks = marks:sub(1, -LOW_WATER_SIZE - 1) end
  if #marks >= MAX_LOW_WATER_MARKS * LOW_WATER_SIZE then
    marks = marks:sub(1, LOW_WATER_SIZE) .. marks:sub(2 * LOW_WATER_SIZE + 1)
  end
  state.log = marks .. struct.pack(LOW_WATER, state.at, state.used, state.extra, 0)
end

---@type Kind
local bucket = {
  advance = function(charge, state)
    if now <= state.at then return end
    if state.at > 0 then
      state.used, state.extra = subtract(charge, state.used, state.extra, scale(charge.limit, now - state.at, charge.span))
    end
    state.at = now
    -- Leased tokens may not have been spent yet, so the refill cannot make up for them.
    local leased = held(charge, state)
    if state.used < leased then state.used, state.extra = leased, 0 end
    if leased > 0 then hold(state, -1, 0) end
    if #state.log > 0 then state.log = lower_to(state.log, state.used, state.extra) end
  end,
  used = function(_, state) return state.used + min(state.extra, 1) end,
  add = take_tokens,
  add_late = function(charge, state, amount)
    if now <= charge.token + charge.capacity * charge.span / charge.limit then take_tokens(charge, state, amount) end
  end,
  refund = function(charge, state, amount, charged_at)
    local marks, stop = state.log, #state.log
    while stop > 0 and low_water(marks, stop) > charged_at do stop = stop - LOW_WATER_SIZE end
    local _, low_tokens, low_parts = low_water(marks, stop)
    local tokens, parts = subtract(charge, amount, 0, scale(charge.limit, max(state.at - charged_at, 0), charge.span))
    if is_less(tokens, parts, low_tokens, low_parts) then tokens, parts = low_tokens, low_parts end
    if tokens >= amount then tokens, parts = amount, 0 end

    local kept = { lower_to(marks:sub(1, stop), subtract(charge, low_tokens, low_parts, tokens, parts)) }
    for later = stop + LOW_WATER_SIZE, #marks, LOW_WATER_SIZE do
      local since, later_tokens, later_parts = low_water(marks, later)
      later_tokens, later_parts = subtract(charge, later_tokens, later_parts, tokens, parts)
      if later_tokens + later_parts > 0 then kept[#kept + 1] = struct.pack(LOW_WATER, since, later_tokens, later_parts, 0) end
    end
    state.log, state.used, state.extra = table.concat(kept), subtract(charge, state.used, state.extra, tokens, parts)
  end,
  expires = function(charge, state)
    return max(state.at, last_expiry(charge, state)) + ceil((state.used * charge.span + state.extra) / charge.limit)
  end,
  snapshot = function(_, state) return state.at, state.extra, state.at, state.used end,
}

---Where the first record from `time` on starts, or else just past the log's end.
---@type fun(log: string, time: integer): integer
local function find_record(log, time)
  local start = #log + 1
  while start > 1 and struct.unpack(RECORD, log, start - RECORD_SIZE) >= time do start = start - RECORD_SIZE end
  return start
end

---@type Kind
local sliding_log = {
  advance = function(charge, state)
    local start, oldest = 1, max(now, state.at) - charge.span
    while start < #state.log do
      local time, amount = struct.unpack(RECORD, state.log, start)
      if time >= oldest then break end
      start, state.used = start + RECORD_SIZE, clamp(state.used - amount, MAX_USED)
    end
    if start > 1 then state.log = state.log:sub(start) end
  end,
  used = count,
  add = function(charge, state, amount)
    if amount == 0 then return end
    count_up(charge, state, amount)
    local time, log = max(now, state.at), state.log
    if #log > 0 and floor(time / charge.setting) == floor(state.at / charge.setting) then
      amount = min(amount + select(2, struct.unpack(RECORD, log, #log - RECORD_SIZE + 1)), MAX_USED)
      log = log:sub(1, -RECORD_SIZE - 1)
    end
    state.at, state.log = time, log .. struct.pack(RECORD, time, amount)
  end,
  add_late = function(charge, state, amount)
    local time, log = min(charge.token, now), state.log
    if time + charge.span < max(now, state.at) then return end
    count_up(charge, state, amount)
    -- It joins the records of its merge span, under the latest of their times.
    local span_start = time - time % charge.setting
    local start, stop = find_record(log, span_start), find_record(log, span_start + charge.setting)
    for record = start, stop - 1, RECORD_SIZE do
      local other_time, other_amount = struct.unpack(RECORD, log, record)
      time, amount = max(time, other_time), min(amount + other_amount, MAX_USED)
    end
    state.at, state.log = max(state.at, time), log:sub(1, start - 1) .. struct.pack(RECORD, time, amount) .. log:sub(stop)
  end,
  refund = function(charge, state, amount, added_at)
    local log, start = state.log, find_record(state.log, added_at)
    if start > #log or added_at + charge.span < max(now, state.at) then return end
    local time, had = struct.unpack(RECORD, log, start)
    local record = had > amount and struct.pack(RECORD, time, had - amount) or ''
    log = log:sub(1, start - 1) .. record .. log:sub(start + RECORD_SIZE)
    state.used, state.log = max(state.used - min(had, amount), 0), log
    state.at = #log > 0 and struct.unpack(RECORD, log, #log - RECORD_SIZE + 1) or 0
  end,
  expires = function(charge, state) return #state.log > 0 and state.at + charge.span + 1 or 0 end,
  -- The oldest record, those that must go before `wanted` fits, and the rest.
  snapshot = function(charge, state, wanted)
    if #state.log == 0 then return end
    local oldest, first, start = struct.unpack(RECORD, state.log)
    local time, left = oldest, state.used - first
    while left + wanted > charge.capacity and start < #state.log do
      local amount
      time, amount, start = struct.unpack(RECORD, state.log, start)
      left = max(left - amount, 0)
    end
    return oldest, first, time, state.used - first - left, state.at, left
  end,
}

---@type fun(charge: Charge, state: State, amount: integer)
local function take_slots(charge, state, amount) hold(state, charge.token, amount, now + SLOT_LIFE) end

---@type Kind
local slots = {
  advance = function(_, state) hold(state, -1, 0) end,
  used = held,
  add = take_slots,
  add_late = take_slots,
  refund = function(_, state, amount, holder) hold(state, holder, -amount) end,
  expires = last_expiry,
  snapshot = function(charge, state) return now, held(charge, state) end,
}

local kinds = { fixed_window, sliding_log, sliding_counter, bucket, bucket, slots }

---@type fun(charge: Charge): integer
local function used(charge) return charge.kind.used(charge, charge.state) end

---@type fun(charge: Charge, slack: integer): boolean
local function fits(charge, slack)
  if charge.capacity == 0 or charge.amount > charge.capacity then return false end
  local over = used(charge) - slack + charge.amount - charge.capacity
  if over <= 0 or charge.kind ~= bucket then return over <= 0 end
  local tokens, parts = scale(charge.limit, charge.setting, charge.span)
  return over <= tokens or over == tokens + 1 and charge.state.extra > 0 and charge.state.extra <= parts
end

local states, changed = {}, {} ---@type table<string, State>, table<string, Charge>

---@type fun(charge: Charge, amount: integer)
local function add(charge, amount)
  charge.kind.add(charge, charge.state, amount)
  changed[charge.key] = charge
end

---@type fun(charge: Charge, amount: integer, token: integer)
local function refund(charge, amount, token)
  charge.kind.refund(charge, charge.state, amount, token)
  changed[charge.key] = charge
end

---Returns false once further rejections would change nothing.
---@param charges Charge[] One client's, in a request that has been rejected
---@return boolean?
local function strike(charges)
  local by_role, deserved = {}, false
  for _, charge in ipairs(charges) do by_role[charge.role] = charge end
  local ban, strikes, unsettled = by_role[BAN], by_role[STRIKES], by_role[UNSETTLED]
  if not strikes or used(ban) > 0 then return false end
  for _, charge in ipairs(charges) do
    local slack = unsettled and charge.kind ~= slots and used(unsettled) or 0
    deserved = deserved or charge.role == LIMIT and not fits(charge, slack)
  end
  if not deserved then return false end
  add(strikes, 1)
  if used(strikes) >= strikes.limit then
    strikes.state.used, strikes.state.log = 0, ''
    add(ban, 1)
  end
  return true
end

---Grants up to half of what is left, and of the 1% that the fleet may hold unspent.
---@type fun(charges: Charge[], id: integer, wanted: integer): integer
local function lease(charges, id, wanted)
  for _, charge in ipairs(charges) do
    hold(charge.state, -1, 0)
    local spare = floor(min(charge.limit, charge.capacity) / 100) - held(charge, charge.state)
    wanted = min(wanted, ceil(spare / 2), floor((charge.capacity - used(charge)) / 2))
  end
  if wanted <= 0 then return 0 end
  for _, charge in ipairs(charges) do
    add(charge, wanted)
    hold(charge.state, id, wanted, now + LEASE_LIFE)
  end
  return wanted
end

---@type fun(charge: Charge, wanted: integer)
local function say_snapshot(charge, wanted)
  local snapshot = { charge.kind.snapshot(charge, charge.state, wanted) }
  say(#snapshot / 2)
  for i = 1, #snapshot, 2 do
    say(clamp(snapshot[i], END_OF_TIME))
    say(clamp(snapshot[i + 1], MAX_USED))
  end
end

---How many of so many identical requests there is room for.
---@type fun(groups: Charge[][], requests: integer): integer
local function count_fitting(groups, requests)
  for earlier = 0, requests - 1 do
    for _, charges in ipairs(groups) do
      for _, charge in ipairs(charges) do
        local taken = charge.role == LIMIT and earlier * charge.amount or 0
        if charge.role <= BAN and not fits(charge, -taken) then return earlier end
      end
    end
  end
  return requests
end

---@type fun(groups: Charge[][], requests: integer, allowed: integer)
local function take(groups, requests, allowed)
  for _, charges in ipairs(groups) do
    for _, charge in ipairs(charges) do say_snapshot(charge, charge.amount * min(allowed + 1, requests)) end
  end
  say(allowed)
  for _, charges in ipairs(groups) do
    for _, charge in ipairs(charges) do
      if allowed > 0 and (charge.role == LIMIT or charge.role == UNSETTLED) then add(charge, charge.amount * allowed) end
    end
    for _ = allowed + 1, requests do
      if not strike(charges) then break end
    end
    say(allowed == requests and charges.wanted > 0 and lease(charges, charges.lease, charges.wanted) or 0)
  end
end

---Charges one counter with what a proxy allowed by itself, up to its capacity. Slots are taken
---whatever the limit, because their requests are in flight and will each free one.
---@param charges Charge[]
local function add_late_charge(charges)
  for _, charge in ipairs(charges) do
    local amount = charge.kind == slots and charge.amount or min(charge.amount, charge.capacity - used(charge))
    if amount > 0 then
      charge.kind.add_late(charge, charge.state, amount)
      changed[charge.key] = charge
    end
  end
  say_snapshot(charges[1], 1)
end

---A damaged key counts as absent, so that it cannot fail every batch that it is in.
---@type fun(key: string): string?
local function get(key)
  local was_read, stored = pcall(call, 'GET', key)
  if was_read then return type(stored) == 'string' and stored or nil end
  if not (stored.err or stored):find('WRONGTYPE') then error(stored) end
end

---@type fun(key: string): State?
local function load_state(key)
  local stored = get(key)
  if not stored then return end
  local ok, at, total, extra, log, holdings = pcall(cmsgpack.unpack, stored)
  ok = ok and type(at) == 'number' and type(total) == 'number' and type(extra) == 'number'
    and type(log) == 'string' and #log % RECORD_SIZE == 0 and type(holdings) == 'table' and #holdings % 3 == 0
  if not ok then return end
  for i = 1, #holdings do
    if type(holdings[i]) ~= 'number' then return end
    holdings[i] = clamp(holdings[i], MAX_USED)
  end
  at, total, extra = clamp(at, END_OF_TIME), clamp(total, MAX_USED), clamp(extra, MAX_USED)
  return { at = at, used = total, extra = extra, log = log, holdings = holdings }
end

local keys_read = 0
local CHARGE_NUMBERS = 9

---@type fun(numbers: integer[], i: integer): Charge
local function read_charge(numbers, i)
  keys_read = keys_read + 1
  local key = KEYS[keys_read]
  local state = states[key]
  if not state then
    state = load_state(key) or { at = 0, used = 0, extra = 0, log = '', holdings = {} }
    states[key] = state
  end
  local charge = {
    key = key, state = state, kind = kinds[numbers[i]], role = numbers[i + 1], limit = max(numbers[i + 2], 1),
    capacity = numbers[i + 3], span = numbers[i + 4], setting = numbers[i + 5] - 1, amount = numbers[i + 6],
    token = numbers[i + 7], is_refundable = numbers[i + 8] == 1,
  }
  charge.kind.advance(charge, state)
  return charge
end

---@type fun(verb: integer, charges: Charge[])
local function adjust(verb, charges)
  for _, charge in ipairs(charges) do
    if verb == ADD then
      add(charge, charge.amount)
    elseif verb == REFUND then
      refund(charge, charge.amount, charge.token)
    elseif verb == RENEW then
      add(charge, max(charge.amount - hold(charge.state, charge.token, 0), 0))
    else
      -- A lease that has expired, or ended with its window, counts as spent.
      local unspent = min(hold(charge.state, charges.lease, -MAX_USED), charge.amount)
      charge.state.used, changed[charge.key] = max(charge.state.used - unspent, 0), charge
    end
  end
end

---@type fun(numbers: integer[]): string
local function run_message(numbers)
  reply, reply_size = { now }, 1
  local i = 3
  while numbers[i] do
    local verb, requests, groups = numbers[i], numbers[i + 1], {}
    i = i + 3
    for group = 1, numbers[i - 1] do
      local charges, size = { lease = numbers[i], wanted = numbers[i + 1] }, numbers[i + 2]
      for charge = 1, size do charges[charge] = read_charge(numbers, i + 3 + (charge - 1) * CHARGE_NUMBERS) end
      groups[group], i = charges, i + 3 + size * CHARGE_NUMBERS
    end
    if verb == TAKE or verb == FORCE then
      take(groups, requests, verb == FORCE and requests or count_fitting(groups, requests))
    elseif verb == LATE_CHARGE then
      add_late_charge(groups[1])
    else
      adjust(verb, groups[1])
    end
  end
  return cmsgpack.pack(reply)
end

-- A receipt is a message's id and its answer. A message that comes again gets the same answer, and
-- one that is older than its receipt has been answered before, so each is applied once.
local replies, receipts = { now }, {} ---@type (integer | string)[], table<string, string>
for message = 2, #ARGV do
  local numbers, key = cmsgpack.unpack(ARGV[message]), KEYS[keys_read + 1]
  local id, last_key = numbers[1], keys_read + numbers[2]
  local _, last_id, answer = pcall(cmsgpack.unpack, receipts[key] or get(key) or '')
  if type(last_id) == 'number' and type(answer) == 'string' and last_id >= id then
    replies[message] = last_id == id and answer or ''
  else
    keys_read = keys_read + 1
    replies[message] = run_message(numbers)
    receipts[key] = cmsgpack.pack(id, replies[message])
  end
  keys_read = last_key
end

for key, receipt in pairs(receipts) do call('SET', key, receipt, 'PX', RECEIPT_LIFE) end
for key, charge in pairs(changed) do
  local state = charge.state
  local life = min(charge.kind.expires(charge, state), END_OF_TIME) - now
  if life > 0 then
    call('SET', key, cmsgpack.pack(state.at, state.used, state.extra, state.log, state.holdings), 'PX', string.format('%d', life))
  else
    call('DEL', key)
  end
end
return replies
