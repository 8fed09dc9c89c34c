// A ring of shared-memory slots between a thread that issues TMA loads and the warps that multiply.
// Weights and activations each have their own, so that weights load before their input exists.
#pragma once

#include "cuda/gemm/instructions.cuh"

namespace jx::gemm {

inline constexpr int kMaxSlots = 24;

struct PipelineShape {
  int slots, slot_bytes;
  JX_HOST_DEVICE int bytes() const { return slots * slot_bytes; }
};

struct PipelineBarriers {
  uint64_t full[kMaxSlots], empty[kMaxSlots];
};

// One thread's place in the ring.
class Pipeline {
 public:
  JX_DEVICE Pipeline(PipelineShape shape, uint32_t data, PipelineBarriers& barriers,
                     const uint64_t& timeout_ns)
      : shape_(shape), data_(data), full_(ptx::SharedAddress(&barriers)), timeout_ns_(timeout_ns) {}

  // By one warp, before a block barrier. A slot is free again after so many `arrivals`.
  JX_DEVICE void Init(int lane, int arrivals, int arrivals_to_fill = 1) const {
    if (lane < shape_.slots) {
      ptx::InitBarrier(full_ + 8 * lane, arrivals_to_fill);
      ptx::InitBarrier(full_ + 8 * (kMaxSlots + lane), arrivals);
    }
    ptx::FenceBarrierInit();
    __syncwarp();
  }

  JX_DEVICE uint32_t data() const { return data_ + slot_ * shape_.slot_bytes; }
  JX_DEVICE uint32_t full() const { return full_ + 8 * slot_; }

  JX_DEVICE void AwaitRoom() const { Wait(empty(), phase_ ^ 1); }

  // The producer waits for the slot, and says how many bytes its TMA loads will bring.
  JX_DEVICE void Acquire(uint32_t bytes) const {
    AwaitRoom();
    ptx::ArriveAndExpect(full(), bytes);
  }

  JX_DEVICE void AwaitData() const { Wait(full(), phase_); }

  // By one lane of a warp whose loads from the slot have all been issued.
  JX_DEVICE void Release(int arrivals) const { ptx::Arrive(empty(), arrivals); }

  // By at most one lap.
  JX_DEVICE void Advance(int slots) {
    slot_ += slots;
    if (slot_ >= shape_.slots) slot_ -= shape_.slots, phase_ ^= 1;
  }

  // By any number.
  JX_DEVICE void Skip(uint32_t slots) {
    const uint32_t end = slot_ + slots, laps = end / shape_.slots;
    slot_ = end - laps * shape_.slots;
    phase_ ^= laps & 1;
  }

 private:
  JX_DEVICE uint32_t empty() const { return full() + 8 * kMaxSlots; }

  // It waits for TMA, or for warps of this block whose own waits end at the workspace's timeout.
  // So this deadline passes only if the GPU is at fault, and then the launch is aborted.
  JX_DEVICE void Wait(uint32_t barrier, uint32_t parity) const {
    if (ptx::TryWait(barrier, parity)) [[likely]]
      return;
    constexpr uint64_t kGraceNs = 60'000'000'000;
    const uint64_t deadline = cuda::ptx::Nanoseconds() + 8 * timeout_ns_ + kGraceNs;
    JX_NO_UNROLL
    while (!ptx::TryWait(barrier, parity)) {
      if (cuda::ptx::Nanoseconds() > deadline) __trap();
    }
  }

  const PipelineShape shape_;
  const uint32_t data_, full_;
  const uint64_t& timeout_ns_;
  int slot_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace jx::gemm
