#include "core/all_reduce/arguments.h"

#include "core/all_reduce/signature.h"

namespace jx::all_reduce {
namespace {

// The rows that a plain sum is cut into: short ones spread a small message over SMs.
int TileVectors(size_t nbytes) { return nbytes <= (256 << 10) ? 128 : 1024; }

// Of a format's quantised values, and of its scales.
std::pair<DType, DType> TypesOf(Format format) {
  if (format == Format::kInt8) return {DType::kInt8, DType::kFloat32};
  if (format == Format::kMxFp8) return {DType::kE4M3, DType::kE8M0};
  if (format == Format::kNvFp4) return {DType::kE2M1, DType::kE4M3};
  return {DType::kE4M3, DType::kFloat32};
}

Parameter ParameterOf(const Buffer& buffer) {
  return {buffer.data, buffer.dtype == DType::kFloat32,
          uint32_t(buffer.dims.size() > 1 ? buffer.dims.back() : 0)};
}

void DecodeEpilogue(const Call& call, Arguments& a) {
  a.wide_sum = call.Find(out::wide_sum).data;
  if (a.wide_sum || call.Has(in::residual)) {
    a.residual = call.Typed(in::residual, a.wide_sum ? DType::kFloat32 : call[in::x].dtype).data;
  }
  a.weight = ParameterOf(call[in::weight]);
  a.bias = ParameterOf(call.Find(in::bias));
  a.norm_bias = ParameterOf(call.Find(in::norm_bias));
  a.post_weight = ParameterOf(call.Find(in::post_weight));
  a.normed = call.Find(out::normed).data;
  a.eps = call[setting::eps];
  a.weight_offset = call[setting::weight_offset];
  a.inverse_hidden = 1.0f / a.hidden;
  a.layer_norm = call[setting::layer_norm];
  if (Buffer rows = call.Find(in::rows)) {
    a.experts = {true,
                 rows.as<int32_t>(),
                 ParameterOf(call[in::gates]),
                 call.Find(in::shared).data,
                 int(rows.dims.back()),
                 int64_t(call[in::x].count() / a.hidden)};
  }
  if (call.Has(setting::format)) {
    a.quant.format = call[setting::format];
    const auto [values, scales] = TypesOf(a.quant.format);
    a.quant.power_of_two = call.Has(setting::power_of_two) && call[setting::power_of_two];
    a.quant.group = call[setting::group_size];
    a.quant.scale = ParameterOf(call.Find(in::scale));
    a.quant.values = call.Typed(out::values, values).data;
    a.quant.scales = call.Typed(out::scales, scales).data;
  }
}

void DecodeScatter(const Call& call, const Peers& peers, Arguments& a) {
  a.shard_bytes = call[out::sum].nbytes();
  if (call[in::x].nbytes() != size_t(peers.size * a.shard_bytes)) {
    throw std::invalid_argument("x does not have a shard for each rank");
  }
  a.x += peers.rank * a.shard_bytes;
  if (a.normed) a.normed += peers.rank * a.shard_bytes;
}

Arguments Decode(const Call& call, const Peers& peers) {
  const Buffer sum = call[out::sum];
  const int per_vector = sizeof(Vector) / sum.itemsize;
  const bool normalises = call.Has(in::weight);
  Arguments a{};
  a.x = call[in::x].data;
  a.sum = sum.data;

  a.hidden = normalises ? sum.dims.back() : TileVectors(sum.nbytes()) * per_vector;
  a.vectors = CeilDiv(a.hidden, per_vector);
  if (normalises) DecodeEpilogue(call, a);

  a.aligned = a.hidden % per_vector == 0 && sum.count() % per_vector == 0;
  for (const Buffer& buffer : call.buffers) a.aligned &= IsAligned(buffer.data);
  if (call.Has(setting::ranks)) DecodeScatter(call, peers, a);
  return a;
}

// Moves on to the rows after the launch's.
void Advance(Arguments& a, size_t itemsize) {
  auto skip = [&](auto& array, size_t per_row) {
    if (array) array += a.rows * per_row;
  };
  const size_t row_bytes = a.hidden * itemsize;
  skip(a.experts.present ? a.experts.shared : a.x, row_bytes);
  skip(a.residual, a.wide_sum ? a.hidden * sizeof(float) : row_bytes);
  skip(a.wide_sum, a.hidden * sizeof(float));
  skip(a.sum, row_bytes);
  skip(a.normed, row_bytes);
  skip(a.experts.rows, a.experts.per_token);
  for (Parameter* parameter :
       {&a.weight, &a.bias, &a.norm_bias, &a.post_weight, &a.quant.scale, &a.experts.gates}) {
    skip(parameter->data, parameter->stride * (parameter->fp32 ? sizeof(float) : itemsize));
  }
  if (a.quant.format == Format::kNone) return;
  skip(a.quant.values, a.hidden * a.quant.value_bits() / 8);
  skip(a.quant.scales, a.hidden / a.quant.group * a.quant.scale_bytes());
}

}  // namespace

void ForEachPiece(const Call& call, const Peers& peers,
                  const std::function<void(const Arguments&)>& launch, int64_t most_vectors) {
  Arguments a = Decode(call, peers);
  const bool two_shot = !a.shard_bytes && call[setting::shots] == 2;
  const Buffer sum = call[out::sum];
  // Normalised shards travel as further rows.
  const int rooms = a.shard_bytes && a.normed ? 2 : 1;
  int64_t most = SlotMap::MostRows(peers, two_shot, a.vectors) / rooms;
  most = Min<int64_t>(most, Max<int64_t>(1, most_vectors / a.vectors));
  if (most == 0) throw std::invalid_argument("a row does not fit the workspace");
  const int64_t rows = CeilDiv(sum.count(), a.hidden), even = CeilDiv(rows, CeilDiv(rows, most));
  for (int64_t done = 0; done < rows; done += even) {
    a.rows = Min(even, rows - done);
    a.last_hidden = Min<int64_t>(a.hidden, sum.count() - (done + a.rows - 1) * a.hidden);
    a.slot_map = SlotMap::Of(peers.size, two_shot, a.rows, a.vectors);
    launch(a);
    Advance(a, sum.itemsize);
  }
}

}  // namespace jx::all_reduce
