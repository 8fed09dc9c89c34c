// The static half of a call as text, which jax_ext/_primitive/lowering.py writes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace jx {

using Settings = std::map<std::string, std::string, std::less<>>;

// From "name=value;name=value".
Settings ReadSettings(std::string_view text);

// These throw an error with the setting's name. `Take` removes it from the rest.
std::string Take(Settings& settings, std::string_view name);
int64_t ParseInt(std::string_view name, std::string_view text);
double ParseFloat(std::string_view name, std::string_view text);

std::vector<std::string_view> Split(std::string_view text, char separator);

// "a or b or c".
std::string Either(const std::vector<std::string>& words);

}  // namespace jx
