// How a back end's ops are found by name. Each registers itself from its own file:
//
//   const Op<Context> registered("all_reduce", Run);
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
  int multiprocessors() const { return view ? view->multiprocessors : device.multiprocessors(); }
};

template <class Context>
struct Op {
  // It may throw. An op of a group must make at least one `Exchange`, on every rank.
  using Function = void (*)(const Call&, const Context&);

  // `closed` stands in for `run` once the group has closed. Without it, the call raises.
  Op(const std::string& name, Function run, Function closed = nullptr) : run(run), closed(closed) {
    Table()[name] = this;
  }

  static const Op& Named(const std::string& name) {
    auto found = Table().find(name);
    if (found == Table().end()) throw std::invalid_argument("this back end has no op " + name);
    return *found->second;
  }

  const Function run, closed;

 private:
  static auto& Table() {
    static auto& table = *new std::map<std::string, const Op*>;
    return table;
  }
};

}  // namespace jx
