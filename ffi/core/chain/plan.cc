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
      : call_(call), peers_(peers), x_(call[in::x]), residual_(call.Find(in::residual)) {}

  int rows() const { return call_[in::x].dims[0]; }
  const Routing& routing() const { return routing_; }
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
    const bool sums = stage.kind == Kind::kRow, has_experts = OfStage(setting::experts);
    const bool is_down = routing_.is_mixture() && plan.stages == 1;
    if (!plan.stages) {
      routing_ = has_experts ? NextRouting() : Routing{.rows = rows()};
      const int most = !has_experts            ? kMaxRows
                       : routing_.is_mixture() ? kMaxRoutedRows
                                               : kMaxPositions;
      Require(rows() >= 1 && rows() <= most, "x has too many rows, or none");
    } else if (!is_down && (has_experts || routing_.experts)) {
      return false;
    }
    Require(has_experts ? sums == is_down && (routing_.is_mixture() || stage.kind == Kind::kColumn)
                        : !is_down && stage.kind != Kind::kInterleaved,
            "a stage is of the wrong kind for its place");
    Require(!has_experts || (stage.activation == Activation::kNone) == (sums || routing_.sizes),
            "experts have one activation, before their down projection");
    const int hidden = sums ? Columns(AxisAt(2)) : 0;
    stage.slots = SumSlots::Of(plan.slots, peers_.size, two_shot(), rows(), hidden);
    if (plan.stages == kMaxStages || End(stage) > kMaxMatrices ||
        stage.slots.end() + kCounterSlots > peers_.layout.slots()) {
      return false;
    }
    Require(stage.kind == Kind::kColumn && !has_experts ? stage.matrices > 0
                                                        : stage.matrices == MatricesAtOnce(stage),
            "a stage has the wrong number of matrices");
    Require(IsAligned(x_.data) && stage.k % kPerVector == 0,
            "a stage's input must have rows of whole, aligned vectors");
    for (int i = first; i < End(stage); i++) plan.matrix[i] = NextMatrix(stage, i == first);
    if (stage.kind == Kind::kGated) {
      const WeightView &gate = plan.matrix[first].weight, &up = plan.matrix[first + 1].weight;
      Require(gate.n.size() == up.n.size(), "gate and up must have one shape");
    }
    if (sums) DecodeAllReduce(stage, plan.matrix[first]);
    plan.stage[plan.stages++] = stage;
    plan.slots = stage.slots.end();
    stage_++;
    return true;
  }

 private:
  struct Results {
    const Result& list;
    int64_t taken = 0;
  };

  static int End(const Stage& stage) { return stage.first_matrix + stage.matrices; }
  int64_t OfStage(const setting::Column& column) const { return call_[column].at(stage_); }
  int64_t OfMatrix(const setting::Column& column) const { return call_[column].at(matrix_); }
  bool two_shot() const { return OfStage(setting::shots) == 2; }
  float Float(const setting::Column& column) const {
    return BitCast<float>(uint32_t(OfStage(column)));
  }
  int Columns(const SplitAxis& n) const { return routing_.experts ? n.inner : n.size(); }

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

  Routing NextRouting() const {
    const Buffer ids = Named(in::ids, OfStage(setting::choices));
    const Buffer groups = Named(in::groups, OfStage(setting::grouping));
    const int experts = AxisAt(2).outer, all = OfStage(setting::experts);
    Require(experts <= kMaxExperts, "a rank has too many experts");
    const Buffer logits = Named(in::per_row, OfStage(setting::logits));
    const bool is_mixture = ids || logits;
    const int64_t per_row = is_mixture ? OfStage(setting::top_k) : 1;
    const int64_t sharers = OfStage(setting::ranks_per_expert);
    Require(is_mixture ? (ids ? ids : logits).dims[0] == rows() && per_row > 0 &&
                             rows() * per_row <= kMaxPositions && groups.dims.empty() &&
                             (!ids || ids.dims[1] == per_row)
                       : groups.dims.size() == 1 && groups.dims[0] == experts,
            "the experts' ids or sizes do not fit");
    Require(!logits || (!ids && logits.dims[1] == all && all <= kMaxExperts &&
                        rows() <= kMaxTopKRows && per_row <= Min(all, kMaxTopK)),
            "the router's logits do not fit");
    return {.ids = ids.as<int32_t>(),
            .logits = logits.data,
            .sizes = is_mixture ? nullptr : groups.as<int32_t>(),
            .fp32_logits = logits.dtype == DType::kFloat32,
            .first_expert = is_mixture ? groups.as<int32_t>() : nullptr,
            .rows = rows(),
            .per_row = int(per_row),
            .experts = experts,
            .all_experts = all,
            .limit = Float(setting::limit),
            .bias_share = 1.0f / (sharers ? sharers : peers_.size)};
  }

  Buffer NextResult(Results& from, int columns, bool fp32 = false) {
    const Buffer result = Named(from.list, from.taken++);
    const int height = &from == &scratch_ ? routing_.choices() : rows();
    Require(result.dims[0] == height && result.dims[1] == columns && IsAligned(result.data) &&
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
      Require(axis.size() > 0 && (axis.outer == 1 || axis.inner % kTileColumns == 0 ||
                                  (routing_.experts && view.k.outer == 1)),
              "a weight's inner axis must be whole tiles");
    }
    Require(!routing_.experts || view.n.outer == routing_.experts,
            "a stage's weights must have the same experts");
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
    const int columns = Columns(view.n);
    Require(view.k.size() == stage.k && columns % kPerVector == 0, "a weight does not fit");
    Matrix matrix{view, NextChannels(setting::scale, view), NextChannels(setting::bias, view)};
    matrix.columns = columns;
    matrix_++;
    if (stage.kind == Kind::kGated && !first) return matrix;
    matrix.first_tile = stage.tiles;
    stage.tiles += CeilDiv(columns, kTileColumns);
    if (routing_.is_mixture()) {
      x_ = NextResult(scratch_, stage.kind == Kind::kInterleaved ? columns / 2 : columns);
    } else if (stage.kind == Kind::kRow) {
      return matrix;
    } else {
      matrix.fp32_result = call_[setting::fp32_result] && stage_ + 1 == call_[setting::kind].size();
      x_ = NextResult(columns_, columns, matrix.fp32_result);
    }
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

  // A back end points `rows` at the positions, and with logits `gates` at its own.
  all_reduce::Experts ExpertsOf(int hidden) const {
    const Buffer gates = Named(in::per_row, OfStage(setting::gates));
    const Buffer shared = Named(in::per_row, OfStage(setting::shared));
    Require(
        routing_.logits || (gates && gates.dims[0] == rows() && gates.dims[1] == routing_.per_row),
        "the gates do not fit the ids");
    Require(!shared || (shared.dims[0] == rows() && shared.dims[1] == hidden &&
                        shared.dtype == x_.dtype && IsAligned(shared.data)),
            "the shared expert's sums do not fit the rows");
    return {.present = true,
            .gates = {gates.data, gates.dtype == DType::kFloat32},
            .shared = shared.data,
            .per_token = routing_.per_row,
            .count = routing_.choices()};
  }

  void DecodeAllReduce(Stage& stage, const Matrix& matrix) {
    all_reduce::Arguments& a = stage.all_reduce;
    a.rows = rows();
    a.hidden = a.last_hidden = matrix.columns;
    Require(a.hidden <= kMaxHidden, "a row-parallel weight has too many columns");
    a.vectors = a.hidden / kPerVector;
    a.aligned = true;
    if (routing_.is_mixture()) a.x = matrix.result, a.experts = ExpertsOf(a.hidden);

    stage.norm_layer = Named(in::layers, OfStage(setting::norm_layer)).as<int32_t>();
    stage.norm_layers = 1;
    for (const auto* column : {&setting::norm_weight, &setting::norm_bias, &setting::post_weight}) {
      const Buffer buffer = Named(in::vectors, OfStage(*column));
      if (buffer.dims.size() == 2) stage.norm_layers = buffer.dims[0];
    }
    a.bias = ParameterOf(setting::sum_bias, a.hidden, matrix.weight.layers);
    a.weight = ParameterOf(setting::norm_weight, a.hidden, stage.norm_layers);
    a.norm_bias = ParameterOf(setting::norm_bias, a.hidden, stage.norm_layers);
    a.post_weight = ParameterOf(setting::post_weight, a.hidden, stage.norm_layers);
    a.eps = Float(setting::eps);
    a.weight_offset = Float(setting::weight_offset);
    a.inverse_hidden = 1.0f / a.hidden;
    a.layer_norm = OfStage(setting::layer_norm);

    Require(!residual_ || (residual_.dims[0] == a.rows && residual_.dims[1] == a.hidden &&
                           IsAligned(residual_.data)),
            "the residual does not fit the rows");
    a.residual = residual_.data;
    const bool fp32 = residual_.dtype == DType::kFloat32;
    a.sum = (x_ = residual_ = NextResult(sums_, a.hidden)).data;
    if (fp32) a.wide_sum = (residual_ = NextResult(sums_, a.hidden, true)).data;
    if (OfStage(setting::normalises)) a.normed = (x_ = NextResult(sums_, a.hidden)).data;
  }

  const Call& call_;
  const Peers& peers_;
  Buffer x_, residual_;
  size_t stage_ = 0, matrix_ = 0;
  Routing routing_{};  // Of the plan that is being extended.
  Results columns_{out::columns}, sums_{out::sums}, scratch_{out::scratch};
};

}  // namespace

void ForEachPlan(const Call& call, const Peers& peers,
                 const std::function<void(Plan&, const Routing&)>& launch) {
  // Nothing is launched until all of the call has been checked.
  std::vector<std::pair<Plan, Routing>> plans;
  for (Decoder decoder(call, peers); !decoder.done();) {
    auto& [plan, routing] = plans.emplace_back(Plan{decoder.rows()}, Routing{});
    while (!decoder.done() && decoder.Extend(plan)) continue;
    routing = decoder.routing();
    Require(plan.stages > (routing.is_mixture() ? 1 : 0),
            "a stage does not fit the workspace, or has too many matrices");
  }
  for (auto& [plan, routing] : plans) launch(plan, routing);
}

}  // namespace jx::chain
