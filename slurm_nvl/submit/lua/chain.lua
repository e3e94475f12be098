-- Slurm loads only one Lua plugin of each kind, so ours calls the one that the site had before.

-- Loads the site's plugin, if `slurm-nvl init` found one, and returns the named functions of it.
local function site_functions(...)
  local found = {}
  if settings.site_source then
    assert((loadstring or load)(settings.site_source, "@" .. settings.site_plugin))()
  elseif settings.site_plugin then
    dofile(settings.site_plugin)
  end
  for _, name in ipairs({ ... }) do
    found[#found + 1] = settings.site_plugin and _G[name] or function() return slurm.SUCCESS end
  end
  return (table.unpack or unpack)(found)
end

-- Calls the site's function, then ours. An error in ours is logged, and the job is accepted.
local function chained(sites, ours)
  return function(...)
    local status = sites(...)
    if type(status) == "number" and status ~= slurm.SUCCESS then return status end
    local ok, result = pcall(ours, ...)
    if ok then return result or slurm.SUCCESS end
    slurm.log_error("slurm-nvl left a job unchanged: %s", tostring(result))
    return slurm.SUCCESS
  end
end
