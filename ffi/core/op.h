// How a back end's ops are found by their signatures. Each registers itself from its own file:
//
//   const Op<Context> registered(op::kSum, Run);
#pragma once

#include "core/call.h"
#include "core/member.h"

namespace jx {

// What a kernel's launcher is given beside the call. A back end may add to it.
struct Caller {
  const Device& device;
  const GroupView* view;  // Null for a local op, and in `closed`.
  Peers peers;            // Set only with `view`.

  // What to size a grid from: the same on every rank of a group.
  int sm_count() const { return view ? view->sm_count : device.sm_count(); }
};

template <class Context>
struct Op {
  // It may throw. An op of a group must make at least one `Exchange`, on every rank.
  using Function = void (*)(const Call&, const Context&);

  // `closed` stands in for `run` once the group has closed. Without it, the call raises.
  Op(const Signature& signature, Function run, Function closed = nullptr)
      : run(run), closed(closed) {
    Table()[&signature] = this;
  }

  static const Op& Of(const Signature& signature) {
    auto found = Table().find(&signature);
    if (found == Table().end()) throw std::invalid_argument("this back end lacks the op");
    return *found->second;
  }

  static std::vector<std::string> Names() {
    std::vector<std::string> names;
    for (const auto& entry : Table()) names.push_back(entry.first->name);
    return names;
  }

  const Function run, closed;

 private:
  static auto& Table() {
    static auto& table = *new std::map<const Signature*, const Op*>;
    return table;
  }
};

}  // namespace jx
