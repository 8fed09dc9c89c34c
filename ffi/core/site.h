// The XLA side of a call that the back ends share: the state of one call site of a compiled
// program, which all local devices see, and the decoding of its buffers.
#pragma once

#include <exception>

#include "core/attributes.h"
#include "core/op.h"
#include "core/xla_order.h"

namespace jx {

// Turns what `body` throws into the error that a handler returns. `name` is the op's, if any.
template <class Body>
ffi::Error Guard(std::string_view name, Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    const std::string who = name.empty() ? "jax_ext" : "jax_ext." + std::string(name);
    return {ffi::ErrorCode::kFailedPrecondition, who + ": " + error.what()};
  }
}

class Site {
 public:
  // Where a site comes from, for ranks that cannot share it: see cpu/site_number.cc.
  struct Origin {
    int64_t lowering, site;
  };

  Site(const Signature& signature, const Attributes& attributes);
  ~Site() {
    TakeFromXla(this);  // Its construction, in case it never ran.
    TakeFromXla(&key);
  }

  // Throws unless the buffers fit the signature.
  Call Decode(ffi::RemainingArgs args, ffi::RemainingRets rets) const;

  const std::string& name;
  const int64_t key;    // Of the group, or 0 for a local op.
  const uint64_t call;  // The fingerprint, whose low bits tell this site from others like it.
  const std::optional<Origin> origin;
  const int64_t program;  // What its program is named, or 0 if that does not count its runs.

 private:
  const bool ordered_;  // It has a last operand that only orders it after a marker.
  size_t operands_;
  const Binding binding_;
  const SiteCount counted_{key};
};

// A site bound to its op. `Self` is the back end's site type, which XLA knows by `id`.
template <class Self, class Context>
class SiteOf : public Site {
 public:
  static inline ffi::TypeId id = {};

  SiteOf(const Signature& signature, const Attributes& attributes)
      : Site(signature, attributes), op(Op<Context>::Of(signature)) {}

  static ffi::ErrorOr<std::unique_ptr<Self>> Instantiate(ffi::Dictionary all) {
    std::string who = "jax_ext";
    try {
      const Attributes attributes(all);
      const std::string name(attributes.Text("op"));
      who += "." + name;
      auto site = std::make_unique<Self>(Signature::Named(name), attributes);
      HandToXla(site.get());
      return site;
    } catch (const std::exception& error) {
      return ffi::Unexpected(ffi::Error::InvalidArgument(who + ": " + error.what()));
    }
  }

  static std::vector<std::string> OpNames() { return Op<Context>::Names(); }

  // Runs a call that has no member: a local op, or one whose group is gone.
  void RunAlone(const Call& call, const Context& context) const {
    if (key != 0 && !op.closed) {
      throw std::runtime_error("the workspace is closed, or this process or device never had it");
    }
    (key == 0 ? op.run : op.closed)(call, context);
  }

  const Op<Context>& op;
};

// What XLA needs to register a custom call that has state.
struct Handlers {
  XLA_FFI_Handler* instantiate;
  XLA_FFI_Handler* execute;
  ffi::TypeId* state_id;
  const ffi::TypeInfo* state_info;

  template <class State>
  static Handlers Of(XLA_FFI_Handler* instantiate, XLA_FFI_Handler* execute) {
    static constexpr ffi::TypeInfo info = ffi::MakeTypeInfo<State>();
    return {instantiate, execute, &State::id, &info};
  }
};

// What a back end gives the Python module.
struct Backend {
  Handlers call, marker;
  std::vector<std::string> (*ops)();
  Device& (*device)(int ordinal);
  std::shared_ptr<Member> (*join)(Device& device, Membership membership);

  template <class S, class D, class M>
  static Backend Of(Handlers call, Handlers marker) {
    auto device = [](int ordinal) -> Device& { return DeviceAt<D>(ordinal); };
    auto join = [](Device& device, Membership membership) {
      std::shared_ptr<Member> member = std::make_shared<M>(device, std::move(membership));
      Member::Open(member);
      return member;
    };
    return {call, marker, S::OpNames, device, join};
  }
};

namespace cpu {
const Backend& backend();
}
namespace cuda {
const Backend& backend();
}

}  // namespace jx
