// Which of the ways to sample a call takes.
#pragma once

#include "core/call.h"
#include "core/logits/signature.h"

namespace jx::logits {

enum class Sampler {
  kFromSupport,  // support.h
  kFromDigest,   // sample.h
  kNucleusPass,  // nucleus_pass.h
  kOnePass,      // one_pass.h
};

inline Sampler SamplerOf(const Call& call) {
  if (call[setting::logprobs] == Logprobs::kSampled) return Sampler::kFromSupport;
  if (call.Has(out::summaries)) return Sampler::kFromDigest;
  return call[setting::filters] == Filtering::kTopP ? Sampler::kNucleusPass : Sampler::kOnePass;
}

}  // namespace jx::logits
