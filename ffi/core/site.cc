#include "core/site.h"

#include <atomic>

namespace jx {
namespace {

DType DTypeOf(ffi::DataType type) {
  using enum ffi::DataType;
  switch (type) {
    case F32:
      return DType::kFloat32;
    case BF16:
      return DType::kBFloat16;
    case F16:
      return DType::kFloat16;
    case S32:
      return DType::kInt32;
    case U32:
      return DType::kUint32;
    case S8:
      return DType::kInt8;
    case F8E4M3FN:
      return DType::kE4M3;
    case F8E8M0FNU:
      return DType::kE8M0;
    case F4E2M1FN:
      return DType::kE2M1;
    default:
      return DType::kOther;
  }
}

Buffer Describe(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  auto dims = buffer.dimensions();
  return {static_cast<std::byte*>(buffer.untyped_data()),
          DTypeOf(type),
          ffi::ByteWidth(type),
          {dims.begin(), dims.size()}};
}

// The ranks of one process share a `Site`, so a count names it. Ranks in several processes get a
// number from the lowering, which is the same in each.
uint64_t FingerprintOf(const Attributes& attributes) {
  static std::atomic<uint64_t> count = 0;
  const uint64_t site = attributes.Has("site") ? attributes.Integer("site") : count++;
  return attributes.Integer("call") | site % (1 << kSiteBits);
}

std::optional<Site::Origin> OriginOf(const Attributes& attributes) {
  if (!attributes.Has("lowering")) return {};
  return Site::Origin{attributes.Integer("lowering"), attributes.Integer("site")};
}

}  // namespace

Site::Site(const Signature& signature, const Attributes& attributes)
    : name(signature.name),
      key(attributes.Integer("key")),
      call(FingerprintOf(attributes)),
      origin(OriginOf(attributes)),
      program(attributes.Has("program") ? attributes.Integer("program") : 0),
      ordered_(attributes.Has("ordered")),
      binding_([&] {
        Binding binding(signature, key ? kInGroup : kLocal, attributes.OpSettings());
        binding.Add(Role::kOperand, attributes.BufferNames("operands"));
        operands_ = binding.size();
        binding.Add(Role::kResult, attributes.BufferNames("results"));
        return binding;
      }()) {}

Call Site::Decode(ffi::RemainingArgs args, ffi::RemainingRets rets) const {
  if (args.size() != operands_ + ordered_ || operands_ + rets.size() != binding_.size()) {
    throw std::invalid_argument("the buffers do not match their names");
  }
  Call decoded{binding_, {}};
  decoded.buffers.reserve(binding_.size());
  for (size_t i = 0; i < operands_; i++) {
    decoded.buffers.push_back(Describe(*args.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < rets.size(); i++) {
    decoded.buffers.push_back(Describe(**rets.get<ffi::AnyBuffer>(i)));
  }
  binding_.Check(decoded.buffers);
  return decoded;
}

}  // namespace jx
