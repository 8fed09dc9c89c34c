#include "core/chain/plan.h"

#include "core/chain/signature.h"

namespace jx::chain {
namespace {

constexpr int kPerVector = BFloat16::kPerVector;

void Require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

// Reads a call's stages in order, and checks that no kernel would leave its buffers.
class Decoder {
 public:
  Decoder(const Call& call, const Peers& peers)
      : call_(call), peers_(peers), x_(call[in::x]), residual_(call.Find(in::residual)) {
    Require(rows() >= 1 && rows() <= kMaxRows, "x must have 1 to 64 rows");
  }

  int rows() const { return x_.dims[0]; }
  bool done() const { return stage_ == call_[setting::kind].size(); }

  // Adds the next stage to the plan, unless the plan has no room for it.
  bool Extend(Plan& plan) {
    const int first = plan.stages ? End(plan.stage[plan.stages - 1]) : 0;
    Stage stage{Kind(OfStage(setting::kind)),
                Activation(OfStage(setting::activation)),
                first,
                int(OfStage(setting::matrices)),
                int(x_.dims[1]),
                0,
                x_.data};
    const bool sums = stage.kind == Kind::kRow;
    stage.slots = SumSlots::Of(plan.slots, peers_.size, two_shot(), rows(), sums ? Columns() : 0);
    if (plan.stages == kMaxStages || End(stage) > kMaxMatrices ||
        stage.slots.end() + kCounterSlots > peers_.layout.slots()) {
      return false;
    }
    Require(stage.kind == Kind::kColumn ? stage.matrices > 0 : stage.matrices == (sums ? 1 : 2),
            "a stage has the wrong number of matrices");
    Require(IsAligned(x_.data) && stage.k % kPerVector == 0,
            "a stage's input must have rows of whole, aligned vectors");
    for (int i = first; i < End(stage); i++) plan.matrix[i] = NextMatrix(stage, i == first);
    if (stage.kind == Kind::kGated) {
      const WeightView &gate = plan.matrix[first].weight, &up = plan.matrix[first + 1].weight;
      Require(gate.n.size() == up.n.size(), "gate and up must have one shape");
    }
    if (sums) DecodeAllReduce(stage, plan.matrix[first].weight);
    plan.stage[plan.stages++] = stage;
    plan.slots = stage.slots.end();
    stage_++;
    return true;
  }

 private:
  static int End(const Stage& stage) { return stage.first_matrix + stage.matrices; }
  int64_t OfStage(const setting::Column& column) const { return call_[column].at(stage_); }
  int64_t OfMatrix(const setting::Column& column) const { return call_[column].at(matrix_); }
  bool two_shot() const { return OfStage(setting::shots) == 2; }
  int Columns() const { return AxisAt(2).size(); }

  SplitAxis AxisAt(int axis) const {
    const size_t at = 5 * matrix_ + axis;
    const auto &sizes = call_[setting::sizes], &strides = call_[setting::strides];
    return {int(sizes.at(at)), int(sizes.at(at + 1)), strides.at(at), strides.at(at + 1)};
  }

  Buffer Named(const BufferName& list, int64_t index) const {
    if (index < 0) return {};
    Require(size_t(index) < call_.List(list).size(), "a setting names a buffer that is missing");
    return call_.List(list)[index];
  }

  Buffer NextResult(const Result& list, int columns, bool fp32 = false) {
    const Buffer result = Named(list, &list == &out::sums ? sums_++ : columns_++);
    Require(result.dims[0] == rows() && result.dims[1] == columns && IsAligned(result.data) &&
                (result.dtype == DType::kFloat32) == fp32,
            "a result has the wrong shape or dtype");
    return result;
  }

  WeightView NextView() const {
    const Buffer array = Named(in::shards, OfMatrix(setting::array));
    const int64_t offset = OfMatrix(setting::offset);
    const WeightView view{array.data + offset * array.itemsize,
                          Named(in::layers, OfMatrix(setting::layer)).as<int32_t>(),
                          call_[setting::strides].at(5 * matrix_ + 4),
                          int(call_[setting::sizes].at(5 * matrix_ + 4)),
                          array.dtype,
                          AxisAt(0),
                          AxisAt(2)};
    Require(array && (array.itemsize != 2 || array.dtype == call_[in::x].dtype),
            "16-bit weights must have x's dtype");
    for (const SplitAxis& axis : {view.k, view.n}) {
      Require(axis.size() > 0 && (axis.outer == 1 || axis.inner % kTileColumns == 0),
              "a weight's inner axis must be whole tiles");
    }
    const int64_t last = offset + view.k.OffsetOf(view.k.size() - 1) +
                         view.n.OffsetOf(view.n.size() - 1) + (view.layers - 1) * view.layer_stride;
    Require(offset >= 0 && last < int64_t(array.count()), "a weight's view leaves its array");
    Require(view.k_major() || view.n.inner_stride == 1, "a weight must have a contiguous axis");
    return view;
  }

  Channels NextChannels(const setting::Column& column, const WeightView& view) const {
    const Buffer buffer = Named(in::shards, OfMatrix(column));
    if (!buffer) return {};
    const bool stacked = buffer.dims.size() == 2, fp32 = buffer.dtype == DType::kFloat32;
    const int64_t length = buffer.dims.empty() ? 1 : buffer.dims.back();
    Require((length == 1 || length == view.n.size()) &&
                (fp32 || buffer.dtype == call_[in::x].dtype) &&
                int64_t(buffer.count()) == (stacked ? view.layers : 1) * length,
            "a scale or a bias does not fit its weight");
    return {buffer.data, uint32_t(stacked ? length : 0), fp32, length == 1};
  }

  // The last result that it takes is the next stage's input.
  Matrix NextMatrix(Stage& stage, bool first) {
    const WeightView view = NextView();
    const int columns = view.n.size();
    Require(view.k.size() == stage.k && columns % kPerVector == 0, "a weight does not fit");
    Matrix matrix{view, NextChannels(setting::scale, view), NextChannels(setting::bias, view)};
    matrix.columns = columns;
    matrix_++;
    if (stage.kind == Kind::kGated && !first) return matrix;
    matrix.first_tile = stage.tiles;
    stage.tiles += CeilDiv(columns, kTileColumns);
    if (stage.kind == Kind::kRow) return matrix;
    matrix.fp32_result = call_[setting::fp32_result] && stage_ + 1 == call_[setting::kind].size();
    x_ = NextResult(out::columns, columns, matrix.fp32_result);
    matrix.result = x_.data;
    return matrix;
  }

  all_reduce::Parameter ParameterOf(const setting::Column& column, int hidden, int layers) const {
    const Buffer buffer = Named(in::vectors, OfStage(column));
    if (!buffer) return {};
    const bool stacked = buffer.dims.size() == 2;
    Require(buffer.dims.back() == hidden && (!stacked || buffer.dims[0] == layers) &&
                IsAligned(buffer.data),
            "a bias or a norm's weight does not fit the rows");
    return {buffer.data, buffer.dtype == DType::kFloat32, uint32_t(stacked ? hidden : 0)};
  }

  void DecodeAllReduce(Stage& stage, const WeightView& weight) {
    all_reduce::Arguments& a = stage.all_reduce;
    a.rows = rows();
    a.hidden = a.last_hidden = weight.n.size();
    Require(a.hidden <= kMaxHidden, "a row-parallel weight has too many columns");
    a.vectors = a.hidden / kPerVector;
    a.aligned = true;

    stage.norm_layer = Named(in::layers, OfStage(setting::norm_layer)).as<int32_t>();
    stage.norm_layers = 1;
    for (const auto* column : {&setting::norm_weight, &setting::norm_bias, &setting::post_weight}) {
      const Buffer buffer = Named(in::vectors, OfStage(*column));
      if (buffer.dims.size() == 2) stage.norm_layers = buffer.dims[0];
    }
    a.bias = ParameterOf(setting::sum_bias, a.hidden, weight.layers);
    a.weight = ParameterOf(setting::norm_weight, a.hidden, stage.norm_layers);
    a.norm_bias = ParameterOf(setting::norm_bias, a.hidden, stage.norm_layers);
    a.post_weight = ParameterOf(setting::post_weight, a.hidden, stage.norm_layers);
    a.eps = BitCast<float>(uint32_t(OfStage(setting::eps)));
    a.weight_offset = BitCast<float>(uint32_t(OfStage(setting::weight_offset)));
    a.inverse_hidden = 1.0f / a.hidden;
    a.layer_norm = OfStage(setting::layer_norm);

    Require(!residual_ || (residual_.dims[0] == a.rows && residual_.dims[1] == a.hidden &&
                           IsAligned(residual_.data)),
            "the residual does not fit the rows");
    a.residual = residual_.data;
    const bool fp32 = residual_.dtype == DType::kFloat32;
    a.sum = (x_ = residual_ = NextResult(out::sums, a.hidden)).data;
    if (fp32) a.wide_sum = (residual_ = NextResult(out::sums, a.hidden, true)).data;
    if (OfStage(setting::normalises)) a.normed = (x_ = NextResult(out::sums, a.hidden)).data;
  }

  const Call& call_;
  const Peers& peers_;
  Buffer x_, residual_;
  size_t stage_ = 0, matrix_ = 0;
  int64_t columns_ = 0, sums_ = 0;  // The next result of each list.
};

}  // namespace

void ForEachPlan(const Call& call, const Peers& peers, const std::function<void(Plan&)>& launch) {
  // Nothing is launched until all of the call has been checked.
  std::vector<Plan> plans;
  for (Decoder decoder(call, peers); !decoder.done();) {
    Plan& plan = plans.emplace_back(Plan{decoder.rows()});
    while (!decoder.done() && decoder.Extend(plan)) continue;
    Require(plan.stages, "a stage does not fit the workspace, or has too many matrices");
  }
  for (Plan& plan : plans) launch(plan);
}

}  // namespace jx::chain
