#include "core/kv/plan.h"

#include <stdexcept>

namespace jx::kv {
namespace {

// Calls `word` with each number of a copy, in the order of the setting. It may write to them. A
// list starts with its length, which is at most `longest`.
template <class Word>
void ForEachWord(PlannedCopy& copy, size_t longest, Word word) {
  auto pair = [&](Pair& both) { word(both[0]), word(both[1]); };
  auto axis = [&](PlannedCopy::Axis& each) { word(each.length), pair(each.stride); };
  auto route = [&](PlannedCopy::Route& each) {
    word(each.rank), word(each.owner), pair(each.bundle);
  };
  auto list = [&](auto& entries, auto entry) {
    int64_t length = entries.size();
    word(length);
    if (size_t(length) > longest) throw std::invalid_argument("the setting copies is malformed");
    entries.resize(length);
    for (auto& each : entries) entry(each);
  };
  word(copy.width), word(copy.offset);
  pair(copy.route_stride), pair(copy.leaf_stride), pair(copy.page_stride),
      pair(copy.subpage_stride);
  pair(copy.start);
  list(copy.axes, axis);
  axis(copy.tile);
  list(copy.leaves, word);
  list(copy.routes, route);
}

}  // namespace

std::vector<int64_t> Encode(PlannedCopy copy) {
  std::vector<int64_t> words;
  ForEachWord(copy, SIZE_MAX, [&](int64_t word) { words.push_back(word); });
  return words;
}

std::vector<PlannedCopy> Decode(const std::vector<int64_t>& words) {
  std::vector<PlannedCopy> copies;
  for (size_t at = 0; at < words.size();) {
    ForEachWord(copies.emplace_back(), words.size(), [&](int64_t& word) {
      if (at == words.size()) throw std::invalid_argument("the setting copies is malformed");
      word = words[at++];
    });
  }
  return copies;
}

}  // namespace jx::kv
