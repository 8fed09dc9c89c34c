// The arithmetic of a launch that has experts, after its matmuls' sums.
#pragma once

#include "core/chain/epilogue.h"

namespace jx::chain {

// Like the other activations, it keeps a NaN.
template <BlockLike Block>
JX_DEVICE float Neuron(Activation activation, float limit, float gate, float up) {
  if (activation == Activation::kClampedSwiglu) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return Block::OverOnePlusExp(gate, -1.702f * gate) * (up + 1);
  }
  if (activation == Activation::kNone) return gate;
  return (activation == Activation::kGelu ? Gelu(gate) : Activate<Block>(activation, gate)) * up;
}

// The scale and the bias of an expert's column.
template <NumberLike T>
JX_DEVICE LoadedChannel<T> ExpertChannel(const Matrix& matrix, bool is_bias, int expert,
                                         int column) {
  const int first = expert * matrix.columns;
  return {is_bias ? matrix.bias : matrix.scale, first + column, first + matrix.columns,
          is_bias ? kNoBias : kNoScale};
}

JX_DEVICE float BiasShare(const Routing& routing, const Stage& stage) {
  return stage.kind == Kind::kRow ? routing.bias_share : 1;
}

// Stores the result of two neighbouring columns at a position. `up` counts under `kGated` alone.
template <NumberLike T, BlockLike Block>
JX_DEVICE void FinishExpertPair(const Routing& routing, const Stage& stage, const Matrix& matrix,
                                int position, int column, Pair sums, Pair up,
                                const PairChannels& channels, const PairChannels& up_channels) {
  const float share = BiasShare(routing, stage);
  JX_UNROLL
  for (int i = 0; i < 2; i++) {
    sums.of[i] = sums.of[i] * channels.scale.of[i] + channels.bias.of[i] * share;
    up.of[i] = up.of[i] * up_channels.scale.of[i] + up_channels.bias.of[i];
    if (stage.kind != Kind::kGated) up.of[i] = stage.kind == Kind::kInterleaved ? sums.of[i] : 1;
  }
  if (stage.kind == Kind::kInterleaved) up.of[0] = up.of[1];
  JX_UNROLL
  for (int i = 0; i < 2; i++) {
    sums.of[i] = Neuron<Block>(stage.activation, routing.limit, sums.of[i], up.of[i]);
  }
  const size_t at = (size_t(position) * matrix.columns + column) / 2;
  if (stage.kind == Kind::kInterleaved) {
    reinterpret_cast<uint16_t*>(matrix.result)[at] = T::Narrow(sums.of);
  } else if (matrix.fp32_result) {
    reinterpret_cast<Pair*>(matrix.result)[at] = sums;
  } else {
    reinterpret_cast<uint32_t*>(matrix.result)[at] = T::Narrow(sums.of);
  }
}

// Turns a row's chosen logits, the highest first, into its gates.
JX_DEVICE void Softmax(float* gates, int count) {
  const float highest = gates[0];
  float total = 0;
  JX_NO_UNROLL
  for (int i = 0; i < count; i++) total += gates[i] = expf(gates[i] - highest);
  JX_NO_UNROLL
  for (int i = 0; i < count; i++) gates[i] /= total;
}

// Gives the last stage each choice's position, and the gates that were worked out from logits.
JX_DEVICE void UseRouting(Stage& stage, const Routing& routing, const int32_t* positions,
                          const float* gates) {
  all_reduce::Experts& experts = stage.all_reduce.experts;
  experts.rows = positions;
  if (routing.logits) experts.gates = {reinterpret_cast<const std::byte*>(gates), true};
}

// Adds up one vector of a row over its experts, and sends that to the all-reduce.
template <NumberLike T, BlockLike Block>
JX_DEVICE void SendExpertsSum(Exchange<Block>& exchange, const Stage& stage, int row, int v) {
  constexpr int kBatch = 8;  // The experts whose loads are in flight at once.
  const all_reduce::Row<T, Block, all_reduce::ExtendedConfig> of(stage.all_reduce, row);
  const Vector sum = Sanitize(of.template Combine<kBatch>(v));
  const SumSlots& slots = stage.slots;
  const int first = slots.two_shot ? slots.owner(row) : 0;
  JX_NO_UNROLL
  for (int peer = first; peer < (slots.two_shot ? first + 1 : exchange.size()); peer++) {
    exchange.Send(peer, slots.Partial(row, exchange.rank()) + v, sum);
  }
}

}  // namespace jx::chain
