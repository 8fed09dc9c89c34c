// How an op's buffers and settings are declared, once for both languages. Each family has a
// signature.h, whose lines say which of its ops have a name, and in what form:
//
//   inline const Signature kNorm{"all_reduce_norm", kInGroup};
//   inline const Operand bias{"bias", {kNorm | kQuant, Like(x) | kFloat32, From(1), kOptional}};
//   inline const Setting<double> eps{"eps", kNorm | kQuant};
//
// Native code reads a call through these objects, as in `call[setting::eps]`. Python gets them from
// ffi/python/signatures.cc, and both have their calls checked by `Binding`.
#pragma once

#include <climits>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "core/buffer.h"

namespace jx {

// "a or b or c", for error messages.
std::string Either(const std::vector<std::string>& words);

// Numbers the declarations of one kind. They are all made while the module loads.
template <class T>
class Declared {
 public:
  Declared(const Declared&) = delete;
  static const std::vector<const T*>& All() { return List(); }

  const std::string name;
  const size_t index;

 protected:
  explicit Declared(const char* name) : name(name), index(List().size()) {
    List().push_back(static_cast<const T*>(this));
  }

 private:
  static std::vector<const T*>& List() {
    static auto& list = *new std::vector<const T*>;
    return list;
  }
};

enum Scope { kLocal, kInGroup };

// An op. Its custom call is "jax_ext_" and its name.
struct Signature : Declared<Signature> {
  Signature(const char* name, Scope scope) : Declared(name), scope(scope) {}
  static const Signature& Named(std::string_view name);

  const Scope scope;
};

struct OpSet {
  OpSet() = default;
  OpSet(const Signature& op);
  bool Has(const Signature& op) const { return bits >> op.index & 1; }

  uint64_t bits = 0;
};

inline OpSet operator|(OpSet a, OpSet b) { return a.bits |= b.bits, a; }

struct Operand;

// The dtypes that a buffer may have: those listed, and that of the operand `like`.
struct Types {
  uint32_t bits = 0;
  const Operand* like = nullptr;

  bool Lists(DType dtype) const { return bits >> int(dtype) & 1; }
  std::vector<std::string> Names() const;
};

constexpr Types operator|(Types a, Types b) { return {a.bits | b.bits, a.like ? a.like : b.like}; }
constexpr Types Only(DType dtype) { return {1u << int(dtype)}; }
constexpr Types Like(const Operand& operand) { return {0, &operand}; }

inline constexpr Types kAnyType{~0u},
    kFloat32 = Only(DType::kFloat32),
    kFloats = kFloat32 | Only(DType::kBFloat16) | Only(DType::kFloat16),
    kInt32 = Only(DType::kInt32), kUint32 = Only(DType::kUint32);

// How many axes a buffer may have. vmap adds some in front.
struct Axes {
  int least = 0, most = INT_MAX;
};

constexpr Axes Exactly(int axes) { return {axes, axes}; }
constexpr Axes From(int least, int most = INT_MAX) { return {least, most}; }

enum Trait {
  kOptional = 1,
  kList = 2,     // One array or more, side by side under one name.
  kInPlace = 4,  // A result that is the very buffer of the operand that it is `Like`.
};

// What a buffer is in some ops.
struct Form {
  OpSet ops;
  Types types;
  Axes axes;
  int traits = 0;
};

enum class Role { kOperand, kResult };

struct BufferName : Declared<BufferName> {
  BufferName(Role role, const char* name, Form form, Form other)
      : Declared(name), role(role), forms{form, other} {}

  const Form* In(const Signature& op) const;  // Null if the op has no such buffer.
  std::string Title() const;

  const Role role;
  const Form forms[2];
};

// `other` is its form in other ops, if that differs.
struct Operand : BufferName {
  Operand(const char* name, Form form, Form other = {})
      : BufferName(Role::kOperand, name, form, other) {}
};

struct Result : BufferName {
  Result(const char* name, Form form, Form other = {})
      : BufferName(Role::kResult, name, form, other) {}
};

// Settings as a caller gives them, before they are checked against their declarations.
using GivenValue = std::variant<int64_t, double, std::string, std::vector<int64_t>>;
using Settings = std::map<std::string, GivenValue>;

// A setting's checked value. The first is for one that a call does not have.
using SettingValue = std::variant<std::monostate, int64_t, double, std::vector<int64_t>>;

template <class T>
inline constexpr size_t kKindOf = std::is_same_v<T, int64_t>  ? 1
                                  : std::is_same_v<T, double> ? 2
                                                              : 3;

struct SettingName : Declared<SettingName> {
  using Words = std::vector<std::pair<std::string, int64_t>>;

  SettingName(const char* name, OpSet ops, int traits, size_t kind, Words words = {})
      : Declared(name), ops(ops), traits(traits), kind(kind), words(words) {}

  SettingValue Checked(const GivenValue& given) const;
  std::string Title() const { return "the setting " + name; }

  const OpSet ops;
  const int traits;
  const size_t kind;  // The index of its type in `SettingValue`.
  const Words words;  // All that it may be, if it is a `Choice`.
};

template <class T>
struct Setting : SettingName {
  Setting(const char* name, OpSet ops, int traits = 0)
      : SettingName(name, ops, traits, kKindOf<T>) {}
};

// One of a few words, each of which stands for a `T`. An integer is given for a word like "2".
template <class T>
struct Choice : SettingName {
  struct Word {
    const char* text;
    T value;
  };

  Choice(const char* name, OpSet ops, std::initializer_list<Word> words, int traits = 0)
      : SettingName(name, ops, traits, kKindOf<int64_t>, Numbered(words)) {}

 private:
  static Words Numbered(std::initializer_list<Word> words) {
    Words numbered;
    for (const Word& word : words) numbered.emplace_back(word.text, int64_t(word.value));
    return numbered;
  }
};

}  // namespace jx
