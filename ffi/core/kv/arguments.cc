// A link's attachments are its directory, its board, and each holder's device tier, then host tier.
#include "core/kv/arguments.h"

#include "core/kv/signature.h"

namespace jx::kv {
namespace {

PageList ReadPages(const Call& call, const Operand& name) {
  Buffer pages = call[name];
  return {pages.as<int32_t>(), int32_t(pages.count()), int32_t(call[setting::pool])};
}

PageSet ReadSet(const Call& call) {
  Buffer set = call[out::set];
  return {set.as<int32_t>(), uint32_t(set.count())};
}

}  // namespace

Transfer ReadTransfer(const Call& call, const Caller& caller) {
  const std::vector<int64_t>&capacity = call[setting::capacity], &parts = call[setting::parts];
  Transfer transfer{};
  transfer.peers = caller.peers;
  transfer.directory = {reinterpret_cast<Directory::Header*>(caller.view->attachments.at(0)),
                        {int32_t(capacity.at(kDevice)), int32_t(capacity.at(kHost))}};
  transfer.board = reinterpret_cast<Board*>(caller.view->attachments.at(1));
  transfer.side = call[setting::side];
  transfer.timeout_ns = Min(call[setting::timeout] * 1e9, 1e18);
  transfer.other_call = call[setting::other_call];
  transfer.request = call[in::request].as<int32_t>();
  transfer.pages = ReadPages(call, in::pages);
  transfer.status = call[out::status].as<int32_t>();
  transfer.work = call[out::work].as<Work>();
  transfer.max_pieces = Work::PiecesIn(call[out::work].nbytes());
  transfer.evicts = call[setting::evicts];
  transfer.waits = call[setting::wait];
  for (End end : {kSource, kTarget}) transfer.parts[end] = parts.at(end);
  transfer.set = ReadSet(call);
  transfer.found = call.Find(out::found).as<int32_t>();
  if (call[out::work].nbytes() > caller.peers.layout.bulk_bytes) {
    throw std::invalid_argument("the pieces of this call do not fit the link's group");
  }
  return transfer;
}

Pairing ReadPairing(const Call& call) {
  return {{ReadPages(call, in::source_pages), ReadPages(call, in::target_pages)},
          ReadSet(call),
          call[out::work].as<Work>(),
          call[out::status].as<int32_t>()};
}

void FindBuffers(const Call& call, const Caller& caller, size_t offset,
                 std::byte* (&buffers)[2][kMaxRanks]) {
  const std::vector<std::byte*>& attachments = caller.view->attachments;
  const size_t holders = call[setting::holders];
  for (size_t i = 0; i + 2 < attachments.size(); i++) {
    buffers[i / holders][i % holders] = attachments[i + 2] + offset;
  }
}

}  // namespace jx::kv
