// A link's attachments are its directory, its board, and each holder's device tier, then host tier.
#include "core/kv/arguments.h"

namespace jx::kv {
namespace {

PageList ReadPages(const Call& call, std::string_view name) {
  Buffer pages = call.in[name];
  return {pages.as<int32_t>(), int32_t(pages.count()), int32_t(call.settings.Int("pool"))};
}

PageSet ReadSet(const Call& call) {
  Buffer set = call.out["set"];
  return {set.as<int32_t>(), uint32_t(set.count())};
}

}  // namespace

Transfer ReadTransfer(const Call& call, const Caller& caller) {
  const Settings& settings = call.settings;
  const std::vector<int64_t> capacity = settings.Ints("capacity"), parts = settings.Ints("parts");
  Transfer transfer{};
  transfer.peers = caller.peers;
  transfer.directory = {reinterpret_cast<Directory::Header*>(caller.view->attachments.at(0)),
                        {int32_t(capacity.at(kDevice)), int32_t(capacity.at(kHost))}};
  transfer.board = reinterpret_cast<Board*>(caller.view->attachments.at(1));
  transfer.side = End(settings.Int("side"));
  transfer.timeout_ns = Min(settings.Float("timeout") * 1e9, 1e18);
  transfer.other_call = settings.Int("other_call");
  transfer.request = call.in["request"].as<int32_t>();
  transfer.pages = ReadPages(call, "pages");
  transfer.status = call.out["status"].as<int32_t>();
  transfer.work = call.out["work"].as<Work>();
  transfer.max_pieces = call.out["work"].dims[0] - 1;
  transfer.evicts = settings.Text("mode") == "get";
  transfer.waits = settings.Int("wait");
  for (End end : {kSource, kTarget}) transfer.parts[end] = parts.at(end);
  transfer.set = ReadSet(call);
  transfer.found = call.out["found"].as<int32_t>();
  if (call.out["work"].nbytes() > caller.peers.layout.bulk_bytes) {
    throw std::invalid_argument("the pieces of this call do not fit the link's group");
  }
  return transfer;
}

Pairing ReadPairing(const Call& call) {
  return {{ReadPages(call, "source_pages"), ReadPages(call, "target_pages")},
          ReadSet(call),
          call.out["work"].as<Work>(),
          call.out["status"].as<int32_t>()};
}

void FindBuffers(const Call& call, const Caller& caller, size_t offset,
                 std::byte* (&buffers)[2][kMaxRanks]) {
  const std::vector<std::byte*>& attachments = caller.view->attachments;
  const size_t holders = call.settings.Int("holders");
  for (size_t i = 0; i + 2 < attachments.size(); i++) {
    buffers[i / holders][i % holders] = attachments[i + 2] + offset;
  }
}

}  // namespace jx::kv
