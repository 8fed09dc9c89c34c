#include "core/kv/plan.h"

#include <stdexcept>

namespace jx::kv {
namespace {

// Calls `word` with each number of a move, in the order of the setting. It may write to them. A
// list starts with its length, which is at most `longest`.
template <class Word>
void ForEachWord(PlannedMove& move, size_t longest, Word word) {
  auto pair = [&](Pair& both) { word(both[0]), word(both[1]); };
  auto axis = [&](PlannedMove::Axis& each) { word(each.length), pair(each.stride); };
  auto route = [&](PlannedMove::Route& each) {
    word(each.rank), word(each.holder), pair(each.bundle);
  };
  auto list = [&](auto& entries, auto entry) {
    int64_t length = entries.size();
    word(length);
    if (size_t(length) > longest) throw std::invalid_argument("the setting moves is malformed");
    entries.resize(length);
    for (auto& each : entries) entry(each);
  };
  word(move.width), word(move.offset);
  pair(move.route_stride), pair(move.leaf_stride), pair(move.page_stride), pair(move.part_stride);
  pair(move.start);
  list(move.axes, axis);
  axis(move.tile);
  list(move.leaves, word);
  list(move.routes, route);
}

}  // namespace

std::vector<int64_t> Encode(PlannedMove move) {
  std::vector<int64_t> words;
  ForEachWord(move, SIZE_MAX, [&](int64_t word) { words.push_back(word); });
  return words;
}

std::vector<PlannedMove> Decode(const std::vector<int64_t>& words) {
  std::vector<PlannedMove> moves;
  for (size_t at = 0; at < words.size();) {
    ForEachWord(moves.emplace_back(), words.size(), [&](int64_t& word) {
      if (at == words.size()) throw std::invalid_argument("the setting moves is malformed");
      word = words[at++];
    });
  }
  return moves;
}

}  // namespace jx::kv
