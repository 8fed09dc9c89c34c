// The KV ops, as launches of a back end's kernels. `Kernels` has:
//
//   Context, and kLongRun for `Schedule`
//   Run<Phase>(context, transfer)     Phase::Run on one block
//   RunFirst<Phase>, RunLast<Phase>   the same, just before a call's copies and just after them
//   Pair(context, pairing)            PairPages on one block
//   Copy(context, copy, max_pieces, claims), where `claims` is the work's after `RunFirst`, or null
//   Break(context, entries)           BreakAll on one block
#pragma once

#include "core/kv/receive.h"
#include "core/kv/release.h"
#include "core/kv/round_trip.h"
#include "core/kv/schedule.h"
#include "core/kv/send.h"
#include "core/kv/signature.h"

namespace jx::kv {

template <class Kernels>
class Ops {
  using Context = typename Kernels::Context;

  template <class Open, class Close, End kInBuffer>
  static void RunTransfer(const Call& call, const Context& context) {
    // All that can throw comes first, so that a request is never left half done.
    const Transfer transfer = ReadTransfer(call, context);
    const auto copies = Schedule(call, context, transfer.work, kInBuffer, Kernels::kLongRun);
    const bool may_ask = transfer.side == kSource && call[setting::over_network];
    if (may_ask) Kernels::template Run<BeforeNetworkSend>(context, transfer);
    Kernels::template RunFirst<Open>(context, transfer);
    for (const CopyDescriptor& copy : copies) {
      Kernels::Copy(context, copy, transfer.max_pieces, &transfer.work->claims);
    }
    Kernels::template RunLast<Close>(context, transfer);
    if (may_ask && transfer.evicts) Kernels::template Run<AfterNetworkSend>(context, transfer);
  }

  static void RunRelease(const Call& call, const Context& context) {
    Kernels::template Run<Release>(context, ReadTransfer(call, context));
  }

  static void RunClosed(const Call& call, const Context& context) {
    Kernels::Break(context, ReadEntries(call));
  }

  static void RunPairPages(const Call& call, const Context& context) {
    Kernels::Pair(context, ReadPairing(call));
  }

  static void RunCopyPages(const Call& call, const Context& context) {
    const Buffer work = call[in::work];
    for (const CopyDescriptor& copy :
         Schedule(call, context, work.as<Work>(), {}, Kernels::kLongRun)) {
      // The work is an operand, which other calls may be reading, so it takes no claims.
      Kernels::Copy(context, copy, Work::PiecesIn(work.nbytes()), nullptr);
    }
  }

  const Op<Context> send_{op::kSend, RunTransfer<OpenSend, CloseSend, kTarget>, RunClosed};
  const Op<Context> send_only_{op::kSendOnly, send_.run, RunClosed};
  const Op<Context> receive_{op::kReceive, RunTransfer<OpenReceive, CloseReceive, kSource>,
                             RunClosed};
  const Op<Context> release_{op::kRelease, RunRelease, RunClosed};
  const Op<Context> pair_pages_{op::kPair, RunPairPages};
  const Op<Context> copy_pages_{op::kCopy, RunCopyPages};
};

}  // namespace jx::kv
