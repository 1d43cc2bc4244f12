#include <algorithm>
#include <utility>

#include "runtime/spec/dtype.hpp"
#include "runtime/spec/expression.hpp"

namespace warpfit::core {

/// Precedence climbing. Each method returns the index of the node that it built.
class ExpressionParser {
 public:
  ExpressionParser(Tokens& tokens, Symbols& symbols) : tokens_(tokens), symbols_(symbols) {}

  Expression parse() && {
    result_.nodes_.clear();
    const std::string_view first = tokens_.peek();
    conditional();
    result_.text_ = tokens_.since(first);
    return std::move(result_);
  }

 private:
  using Op = Expression::Op;
  using Index = uint16_t;

  static constexpr int kMaxDepth = 32;
  static constexpr size_t kMaxNodes = 256;

  struct Infix {
    std::string_view token;
    int precedence;
    Op op;
  };
  static constexpr std::array<Infix, 13> kInfixes{{
      {"||", 1, Op::kOr},
      {"&&", 2, Op::kAnd},
      {"==", 3, Op::kEqual},
      {"!=", 3, Op::kNotEqual},
      {"<", 4, Op::kLess},
      {"<=", 4, Op::kLessEqual},
      {">", 4, Op::kGreater},
      {">=", 4, Op::kGreaterEqual},
      {"+", 5, Op::kAdd},
      {"-", 5, Op::kSubtract},
      {"*", 6, Op::kMultiply},
      {"/", 6, Op::kDivide},
      {"%", 6, Op::kModulo},
  }};

  Index add(Op op, std::array<Index, 3> operands, int64_t value = 0) {
    if (result_.nodes_.size() == kMaxNodes) {
      tokens_.fail("an expression may have at most {} terms", kMaxNodes);
    }
    result_.nodes_.push_back({op, operands, value});
    return static_cast<Index>(result_.nodes_.size() - 1);
  }

  Index constant(int64_t value) { return add(Op::kConstant, {}, value); }

  Index nested(Index (ExpressionParser::*rule)()) {
    if (++depth_ > kMaxDepth) tokens_.fail("an expression may nest at most {} deep", kMaxDepth);
    const Index index = (this->*rule)();
    --depth_;
    return index;
  }

  Index inner() { return nested(&ExpressionParser::conditional); }

  Index after(std::string_view token) {
    tokens_.expect(token);
    return inner();
  }

  Index conditional() {
    const Index condition = binary(1);
    if (tokens_.peek() != "?") return condition;
    return add(Op::kSelect, {condition, after("?"), after(":")});
  }

  Index binary(int precedence) {
    Index left = unary();
    while (true) {
      const auto* infix = std::ranges::find(kInfixes, tokens_.peek(), &Infix::token);
      if (infix == kInfixes.end() || infix->precedence < precedence) return left;
      tokens_.expect(infix->token);
      left = add(infix->op, {left, binary(infix->precedence + 1)});
    }
  }

  Index unary() {
    if (tokens_.accept("-"))
      return add(Op::kSubtract, {constant(0), nested(&ExpressionParser::unary)});
    if (tokens_.accept("!"))
      return add(Op::kEqual, {constant(0), nested(&ExpressionParser::unary)});
    if (tokens_.peek() == "(") return closed(after("("));
    if (!tokens_.at_name()) return constant(tokens_.integer());
    const std::string name = tokens_.name("a name");
    if (tokens_.accept("(")) return closed(call(name));

    const SymbolId id = declared(name);
    const Symbol::Kind kind = symbols_[id].kind;
    if (kind == Symbol::Kind::kTensor || kind == Symbol::Kind::kWorkspace ||
        kind == Symbol::Kind::kType || kind == Symbol::Kind::kReal ||
        kind == Symbol::Kind::kTensorMap) {
      tokens_.fail("'{}' is not an integer", name);
    }
    result_.varies_ |= symbols_[id].varies;
    return add(Op::kSymbol, {}, id);
  }

  Index closed(Index index) {
    tokens_.expect(")");
    return index;
  }

  Index call(const std::string& function) {
    if (function == "min") return add(Op::kMin, {inner(), after(",")});
    if (function == "max") return add(Op::kMax, {inner(), after(",")});
    if (function == "ceil_div") return add(Op::kCeilDiv, {inner(), after(",")});
    if (function == "clamp")
      return add(Op::kMin, {add(Op::kMax, {inner(), after(",")}), after(",")});
    if (function == "ceil_pow2") return add(Op::kCeilPow2, {inner()});
    if (function == "floor_pow2") return add(Op::kFloorPow2, {inner()});
    if (function == "team") return add(Op::kTeam, {inner()});
    if (function == "alignment") return alignment();
    if (function == "sizeof") return size_of();
    if (function == "bucket") return bucket();
    if (function == "aligned") return aligned();
    if (function == "total") return total();
    tokens_.fail("there is no function '{}'", function);
  }

  Index size_of() {
    const std::string name = tokens_.name("a type");
    if (const auto dtype = dtype_named(name)) return constant(info(*dtype).bytes);
    return add(Op::kSizeof, {}, declared(name, Symbol::Kind::kType, "a type"));
  }

  Index bucket() {
    const SymbolId id =
        declared(tokens_.name("a dimension"), Symbol::Kind::kDimension, "a dimension");
    result_.varies_ |= symbols_[id].varies;
    return add(Op::kBucket, {}, id);
  }

  Index aligned() {
    const Index elements = inner();
    tokens_.expect(",");
    return add(Op::kLessEqual, {elements, alignment()});
  }

  Index alignment() {
    Index least = alignment_of_item();
    while (tokens_.accept(",")) least = add(Op::kMin, {least, alignment_of_item()});
    return least;
  }

  Index alignment_of_item() {
    const auto id = symbols_.find(tokens_.peek());
    if (!id || symbols_[*id].kind != Symbol::Kind::kTensor) return add(Op::kLowestBit, {inner()});
    tokens_.expect(tokens_.peek());
    symbols_[*id].in_key = true;
    return add(Op::kSymbol, {}, *id);
  }

  Index total() {
    if (!symbols_.ragged) tokens_.fail("total() needs a list with a run-time dimension");
    if (std::exchange(in_total_, true)) tokens_.fail("total() cannot hold another");
    result_.varies_.with_call = true;
    const Index sum = add(Op::kTotal, {inner()}, *symbols_.ragged);
    in_total_ = false;
    return sum;
  }

  SymbolId declared(const std::string& name) {
    const auto id = symbols_.find(name);
    if (!id) tokens_.fail("'{}' is not declared above this line", name);
    return *id;
  }

  SymbolId declared(const std::string& name, Symbol::Kind kind, std::string_view what) {
    const SymbolId id = declared(name);
    if (symbols_[id].kind != kind) tokens_.fail("'{}' is not {}", name, what);
    return id;
  }

  Tokens& tokens_;
  Symbols& symbols_;
  Expression result_;
  int depth_ = 0;
  bool in_total_ = false;
};

Expression Expression::parse(Tokens& tokens, Symbols& symbols) {
  return ExpressionParser(tokens, symbols).parse();
}

}  // namespace warpfit::core
