#include "core/site.h"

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

int64_t TakeInt(Settings& settings, std::string_view name) {
  return ParseInt(name, Take(settings, name));
}

std::optional<Site::Origin> TakeOrigin(Settings& settings) {
  if (!settings.contains("lowering")) return {};
  return Site::Origin{TakeInt(settings, "lowering"), TakeInt(settings, "program")};
}

}  // namespace

// The settings that every call has are taken out, which leaves the op's own.
Site::Site(const Signature& signature, Settings settings)
    : name(signature.name),
      key(TakeInt(settings, "key")),
      call(TakeInt(settings, "call")),
      origin(TakeOrigin(settings)),
      binding_([&] {
        const std::string inputs = Take(settings, "inputs"), outputs = Take(settings, "outputs");
        Binding binding(signature, key ? kInGroup : kLocal, settings);
        binding.Add(Role::kOperand, Split(inputs, ','));
        operands_ = binding.size();
        binding.Add(Role::kResult, Split(outputs, ','));
        return binding;
      }()) {}

Call Site::Decode(ffi::RemainingArgs args, ffi::RemainingRets rets) const {
  if (args.size() != operands_ || args.size() + rets.size() != binding_.size()) {
    throw std::invalid_argument("the buffers do not match their names");
  }
  Call decoded{binding_, {}};
  decoded.buffers.reserve(binding_.size());
  for (size_t i = 0; i < args.size(); i++) {
    decoded.buffers.push_back(Describe(*args.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < rets.size(); i++) {
    decoded.buffers.push_back(Describe(**rets.get<ffi::AnyBuffer>(i)));
  }
  binding_.Check(decoded.buffers);
  return decoded;
}

}  // namespace jx
