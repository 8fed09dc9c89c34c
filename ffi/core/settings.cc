#include "core/settings.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>

namespace jx {
namespace {

std::invalid_argument Mistake(std::string_view name, const std::string& what) {
  return std::invalid_argument("the setting " + std::string(name) + " " + what);
}

template <class T>
T Parse(std::string_view name, std::string_view text, const std::string& kind) {
  T value;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw Mistake(name, "must be " + kind + ", not '" + std::string(text) + "'");
  }
  return value;
}

}  // namespace

Settings ReadSettings(std::string_view text) {
  Settings settings;
  for (std::string_view entry : Split(text, ';')) {
    const size_t equals = entry.find('=');
    const std::string_view name = entry.substr(0, equals);
    if (equals == entry.npos) throw Mistake(name, "has no value");
    if (!settings.emplace(name, entry.substr(equals + 1)).second) {
      throw Mistake(name, "is given twice");
    }
  }
  return settings;
}

std::string Take(Settings& settings, std::string_view name) {
  const auto found = settings.find(name);
  if (found == settings.end()) throw Mistake(name, "is missing");
  return std::move(settings.extract(found).mapped());
}

int64_t ParseInt(std::string_view name, std::string_view text) {
  return Parse<int64_t>(name, text, "an integer");
}

double ParseFloat(std::string_view name, std::string_view text) {
  return Parse<double>(name, text, "a number");
}

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    size_t end = std::min(text.find(separator), text.size());
    parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::string Either(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : " or ") + word;
  return text;
}

}  // namespace jx
