-- Reads hints from #NVL lines, from variables and from the handover in --extra. submit/hints.py
-- does the same in Python. Each reader fills in a table, and returns a message if the user has
-- made a mistake.

local TRUTH = { ["1"] = 1, yes = 1, ["true"] = 1, on = 1, ["0"] = 0, no = 0, ["false"] = 0, off = 0 }
local NO_FOLDER = { ["0"] = 0, off = 0, none = 0 }
local MAX_GPUS, TO_SCRIPT = settings.max_gpus, settings.to_script
-- From the table in model/hints.py: each hint's kind by its name, and its name by its variable.
local KINDS, VARIABLES = {}, {}
for _, hint in ipairs(settings.hints) do KINDS[hint.name], VARIABLES[hint.variable] = hint.kind, hint.name end

-- Every hint's name or variable, each after this prefix, as "a, b or c".
local function every_hint(prefix, field)
  local words = {}
  for index, hint in ipairs(settings.hints) do words[index] = prefix .. hint[field] end
  return table.concat(words, ", ", 1, #words - 1) .. " or " .. words[#words]
end

local function items(list)
  return string.gmatch(list or "", "[^,]+")
end

local function quoted(text)
  return "'" .. text:sub(1, 40):gsub("[^%w%p ]", "?") .. "'"
end

local function signal_number(name, to_script)
  local number = settings.signals[name:lower():gsub("^sig", "")]
  return number and number > 0 and to_script and number + TO_SCRIPT or number
end

-- For each kind: the value that a text stands for, if any, and what to give instead.
local READERS = {
  GPUS = function(text)
    local count = text:find("^%d+$") and tonumber(text)
    return count and count >= 1 and count <= MAX_GPUS and count,
      string.format("give a number of GPUs from 1 to %d", MAX_GPUS)
  end,
  NODES = function(text)
    local count = #text < 9 and text:find("^%d+$") and tonumber(text)
    return count and count <= settings.max_standby and count, "give a number of nodes, such as 1"
  end,
  SWITCH = function(text) return TRUTH[text], "use 1 or 0" end,
  FOLDER = function(text)
    return text:find("^/") and 1 or NO_FOLDER[text], "give a whole path, such as /dev/shm, or none"
  end,
  SIGNAL = function(text)
    return signal_number(text:gsub("^b:", ""), text:find("^b:")),
      "give a signal such as USR2 or B:USR1, or none"
  end,
}

local function set_hint(hints, name, text, spelled)
  text = text:sub(1, 40):lower():match("^%s*(.-)%s*$")
  local value, fix = READERS[KINDS[name]](text)
  if not value then return string.format("%s is %s: %s", spelled, quoted(text), fix) end
  hints[name] = value
end

local function read_variables(hints, lookup)
  for variable, name in pairs(VARIABLES) do
    local text = KINDS[name] ~= "TEXT" and lookup(variable)
    local mistake = text and text ~= "" and set_hint(hints, name, text, variable)
    if mistake then return mistake end
  end
end

-- Hints that are text are read on the script's node, and only passed over here. Of a folder, the
-- start stays, which says whether there is one.
local function without_text_hints(text)
  local kept, at = {}, 1
  while true do
    local first, last, name = text:find("%-%-nvl%-([%a-]+)", at)
    if not first or text:sub(at, first):find("#", 1, true) then break end
    local value = (KINDS[name] == "TEXT" or KINDS[name] == "FOLDER")
      and (text:match("^=()", last + 1) or text:match("^%s+()", last + 1))
    local after = value and (text:match('^"[^"]*"()', value) or text:match("^'[^']*'()", value)
      or text:match("^[^%s#]+()", value))
    kept[#kept + 1] = after and text:sub(at, first - 1) .. " " or text:sub(at, last)
    if after and KINDS[name] == "FOLDER" then
      kept[#kept + 1] = "--nvl-" .. name .. "=" .. text:sub(value, after - 1):match("^[^%s#]*") .. " "
    end
    at = after or last + 1
  end
  return table.concat(kept) .. text:sub(at)
end

local function read_line(hints, text)
  text = without_text_hints(text)
  local following = text:match("^[^#]*"):gsub("[\"']", ""):gmatch("%S+")
  for word in following do
    local flag, equals, value = word:match("^([^=]*)(=?)(.*)")
    local name = flag:match("^%-%-nvl%-(.*)")
    local kind = KINDS[name or ""]
    if kind == "TEXT" then return flag .. " needs a value" end
    if not kind then return quoted(flag) .. " is not a hint: use " .. every_hint("--nvl-", "name") end
    if equals == "" then value = kind == "SWITCH" and "1" or following() or "" end
    local mistake = set_hint(hints, name, value, flag)
    if mistake then return mistake end
  end
end

-- Reads the hints of one component of a job. The second result says whether a later one has any.
local function read_script(hints, script, component)
  local last, at = nil, script:find("#NVL", 1, true)
  while at do last, at = at, script:find("#NVL", at + 4, true) end
  local number, current, in_header, later = 0, 0, true, false
  for start, line in script:gmatch("()([^\n]*)\n?") do
    if start > (last or 0) then break end
    number = number + 1
    local text = line:match("^%s*#NVL([%s-].*)")
    local mistake
    if text and not in_header then
      mistake = text:find("--nvl", 1, true) and "this #NVL line is below the first command: move it up"
    elseif text then
      mistake = read_line(current == component and hints or {}, text)
      later = later or current > component
    elseif in_header and line:find("^#SBATCH") then
      local word = line:lower():match("^#sbatch%s*(%S+)")
      if word == "hetjob" or word == "packjob" then current = current + 1 end
    elseif line:find("^%s*[^%s#]") then
      in_header = false
    end
    if mistake then return string.format("line %d of the script: %s", number, mistake) end
  end
  return nil, later
end

-- A list such as "a,b=2" as a table. A name without a number gets 1.
local function read_fields(list)
  local fields = {}
  for item in items(list) do
    fields[item:match("^[^=]*")] = tonumber(item:match("=(%d%d?%d?%d?%d?)$") or "") or 1
  end
  return fields
end

-- The handover is how nvl-sbatch and cli_filter.lua pass what they know to job_submit.lua: a last
-- word of --extra, such as "nvl:wrapped,tp=8". Users can write one too, so it is only a request.
-- Beside the hints it may hold:
--   wrapped  the wrapper has read the script and the environment, so its hints are final
--   told     the wrapper has already shown the user the notices
--   script   the filter has read the #NVL lines of the later components
--   own=N    the user gave --segment=N
--   set=N    the filter chose --segment=N
--   grown    the filter has added the standbys to --segment
--   warns=N  the job's --signal, which Slurm does not show to job_submit.lua
-- Returns its fields and, if there is a handover, the user's own text before it.
local function split_handover(extra)
  local at = (" " .. (extra or "")):match("^.*() ")
  local listed = extra and extra:match("^nvl:(.*)", at)
  return read_fields(listed), listed and extra:sub(1, math.max(0, at - 2))
end

-- Copies the valid hints of a handover into `hints`.
local function take_handed_over(hints, handover)
  for name, kind in pairs(KINDS) do
    local value = kind ~= "TEXT" and handover[name]
    if value and (kind ~= "GPUS" or (value > 0 and value <= MAX_GPUS)) then hints[name] = value end
  end
  hints.signal = hints.signal or handover.warns
end
