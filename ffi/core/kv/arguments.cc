// A rank's attachments are its device's gates, and then the link's status page, each queue's
// directory, and the buffers by tier, queue and owner.
#include "core/kv/arguments.h"

#include "core/kv/signature.h"

namespace jx::kv {
namespace {

enum Attachment { kGates, kStatusPage, kFirstDirectory };

PageList ReadPages(const Call& call, const Operand& name) {
  Buffer pages = call[name];
  return {pages.as<int32_t>(), int32_t(pages.dims.back()), int32_t(call[setting::pool])};
}

PageSet ReadSet(const Call& call) {
  Buffer set = call[out::set];
  return {set.as<int32_t>(), uint32_t(set.count())};
}

void Require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

}  // namespace

Entries ReadEntries(const Call& call) {
  const Buffer requests = call[in::request], statuses = call[out::status], to = call.Find(in::to);
  const size_t count = requests.count();
  Require(count <= kMaxEntries, "the call has too many requests");
  Require(statuses.count() == count && (!to || to.count() == count) &&
              call[in::pages].count() == count * call[in::pages].dims.back(),
          "request, pages, to and status must have equally many entries");
  return {requests.as<int32_t>(), statuses.as<int32_t>(), int32_t(count), !requests.dims.empty()};
}

Transfer ReadTransfer(const Call& call, const Caller& caller) {
  const std::vector<std::byte*>& attachments = caller.view->attachments;
  Transfer transfer{};
  transfer.peers = caller.peers;
  for (Tier tier : {kDevice, kHost}) transfer.capacity[tier] = call[setting::capacity].at(tier);
  for (End end : {kSource, kTarget}) {
    transfer.subpages[end] = call[setting::subpages].at(end);
    transfer.replicas[end] = call[setting::replicas].at(end);
    Require(transfer.replicas[end] <= kMaxReplicas, "the link has too many replicas");
  }
  transfer.status_page = reinterpret_cast<StatusPage*>(attachments.at(kStatusPage));
  for (int queue = 0; queue < transfer.replicas[kTarget]; queue++) {
    transfer.queues[queue] =
        reinterpret_cast<Directory::Header*>(attachments.at(kFirstDirectory + queue));
  }
  transfer.side = call[setting::side];
  transfer.replica = call.Find(in::replica).as<int32_t>();
  transfer.timeout_ns = Min(call[setting::timeout] * 1e9, 1e18);
  transfer.other_call = call[setting::other_call];
  transfer.entries = ReadEntries(call);
  transfer.to = call.Find(in::to).as<int32_t>();
  transfer.pages = ReadPages(call, in::pages);
  transfer.metadata_size = call[setting::metadata_size];
  if (const Buffer metadata = call.Find(in::metadata)) {
    Require(metadata.count() == size_t(transfer.entries.count) * transfer.metadata_size,
            "metadata must have a row of metadata_size words for each request");
    transfer.metadata = metadata.as<int32_t>();
  }
  if (call.Has(in::cache) && transfer.side == kSource) {
    transfer.gates = reinterpret_cast<const Gate*>(attachments.at(kGates));
  }
  transfer.evicts = call[setting::evicts];
  transfer.waits = call[setting::wait];
  transfer.cancels = call.Has(setting::cancel) && call[setting::cancel];
  transfer.work = call[out::work].as<Work>();
  transfer.max_pieces = Work::PiecesIn(call[out::work].nbytes());
  transfer.set = ReadSet(call);
  transfer.notes = call[out::notes].as<Note>();
  transfer.tickets = call[out::tickets].as<uint64_t>();
  Require(Inbox::Bytes(transfer.max_pieces) <= caller.peers.layout.bulk_bytes,
          "the pieces of this call do not fit the link's group");
  return transfer;
}

Pairing ReadPairing(const Call& call) {
  return {{ReadPages(call, in::source_pages), ReadPages(call, in::target_pages)},
          ReadSet(call),
          call[out::work].as<Work>(),
          call[out::status].as<int32_t>()};
}

void FindBuffers(const Call& call, const Caller& caller, size_t offset,
                 std::span<std::byte*> buffers) {
  const auto attached = std::span(caller.view->attachments)
                            .subspan(kFirstDirectory + call[setting::replicas].at(kTarget));
  Require(attached.size() <= buffers.size(), "the link has too many buffers");
  for (size_t i = 0; i < attached.size(); i++) buffers[i] = attached[i] + offset;
}

}  // namespace jx::kv
