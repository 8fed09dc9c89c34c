// A stage with experts on a CPU rank, which takes one chosen expert after another.
#pragma once

#include <algorithm>

#include "core/chain/experts.h"
#include "cpu/block.h"
#include "cpu/chain/scratch.h"

namespace jx::cpu {

// The order of core/chain/routing.h. A row that chose an expert twice has one position for both.
struct SortedRows {
  std::vector<int> ends;           // Of each expert's positions.
  std::vector<int> rows;           // At each position.
  std::vector<int32_t> positions;  // Of each choice.
  std::vector<float> gates;        // Likewise, if the launch has logits.

  template <class T>
  SortedRows(T, const chain::Routing& routing) {
    if (routing.ids) positions.assign(routing.ids, routing.ids + routing.choices());
    for (int row = 0; routing.logits && row < routing.rows; row++) {
      routing.fp32_logits ? Choose<Float32>(routing, row) : Choose<T>(routing, row);
    }
    std::vector<std::vector<int>> choices(routing.experts);
    for (size_t i = 0; i < positions.size(); i++) {
      positions[i] = routing.ExpertOf(positions[i], routing.ReadFirstExpert());
      if (positions[i] >= 0) choices[positions[i]].push_back(i);
    }
    for (int expert = 0; expert < routing.experts; expert++) {
      const size_t first = rows.size();
      for (int i : choices[expert]) {
        const int row = i / routing.per_row;
        if (rows.size() == first || rows.back() != row) rows.push_back(row);
        positions[i] = rows.size() - 1;
      }
      const int size = routing.sizes ? routing.ReadSize(expert) : 0;
      for (int i = 0; i < Min(size, routing.rows - int(first)); i++) rows.push_back(first + i);
      ends.push_back(rows.size());
    }
  }

 private:
  // Appends a row's ids to `positions`, and their softmax to `gates`.
  template <class T>
  void Choose(const chain::Routing& routing, int row) {
    std::vector<std::pair<uint32_t, int>> order;
    for (int id = 0; id < routing.all_experts; id++) {
      order.emplace_back(~routing.ReadKey<T>(row, id), id);
    }
    std::partial_sort(order.begin(), order.begin() + routing.per_row, order.end());
    for (const auto& [key, id] : std::span(order).first(routing.per_row)) {
      positions.push_back(id), gates.push_back(routing.LogitOf(~key));
    }
    chain::Softmax(gates.data() + row * routing.per_row, routing.per_row);
  }
};

// Positions `first` to `first + x.rows` of one expert.
template <class T>
void RunExpert(DType dtype, bool ok, const chain::Routing& routing, const chain::Stage& stage,
               const chain::Matrix* matrix, int expert, int first, PaddedRows x, Scratch& scratch) {
  const int columns = matrix->columns, last = MatricesAtOnce(stage) - 1;
  for (int panel = 0; panel < columns; panel += kPanelColumns) {
    const int width = Min(kPanelColumns, columns - panel);
    for (int i = 0; i <= last; i++) {
      MultiplyPanel(dtype, x, matrix[i].weight, expert * columns + panel, width, scratch.sums[i]);
    }
    for (int i = 0; i < width; i += 2) {
      auto channels = [&](const chain::Matrix& of) {
        auto load = [&](bool is_bias, int column) {
          return chain::ExpertChannel<T>(of, is_bias, expert, panel + column).value();
        };
        return chain::PairChannels{{load(false, i), load(false, i + 1)},
                                   {load(true, i), load(true, i + 1)}};
      };
      const chain::PairChannels own = channels(matrix[0]), up = channels(matrix[last]);
      for (int row = 0; row < x.rows; row++) {
        auto pair = [&](int m) {
          const float* sums = scratch.sums[m][row].of + i;
          return ok ? chain::Pair{sums[0], sums[1]} : chain::Pair{NaN(), NaN()};
        };
        chain::FinishExpertPair<T, Block>(routing, stage, *matrix, first + row, panel + i, pair(0),
                                          pair(last), own, up);
      }
    }
  }
}

// Under `kRow` it also sends the rank's partial sums.
template <class T>
void RunExperts(DType dtype, Exchange<Block>& exchange, const chain::Routing& routing,
                const SortedRows& sorted, chain::Stage& stage, const chain::Matrix* matrix,
                Scratch& scratch) {
  const bool is_down = stage.kind == chain::Kind::kRow;
  int first = 0;
  for (int expert = 0; expert < routing.experts; expert++) {
    while (const int count = Min(sorted.ends[expert] - first, chain::kMaxRows)) {
      auto row_of = [&](int i) { return is_down ? first + i : sorted.rows[first + i]; };
      const PaddedRows x = scratch.Widen<T>(stage.x, count, stage.k, row_of);
      RunExpert<T>(dtype, exchange.ok(), routing, stage, matrix, expert, first, x, scratch);
      first += count;
    }
  }
  if (routing.sizes) {
    const size_t row_bytes = matrix->result_row_bytes();
    std::fill(matrix->result + first * row_bytes, matrix->result + routing.rows * row_bytes,
              std::byte{});
  }
  if (!is_down) return;
  UseRouting(stage, routing, sorted.positions.data(), sorted.gates.data());
  for (int row = 0; row < routing.rows; row++) {
    for (int v = 0; v < stage.all_reduce.vectors; v++) SendExpertsSum<T>(exchange, stage, row, v);
  }
}

}  // namespace jx::cpu
