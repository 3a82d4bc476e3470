// Encodes the messages that ranks of one build send each other. The bytes are never stored or read from a client.
//
// Trivially copyable values, strings, vectors and optionals are supported, and so is any plain struct of those. The
// compiler finds a struct's members, so a new member reaches the other ranks without being listed anywhere.
#pragma once

#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "core/status.h"

namespace moiety::wire {

template <typename T>
concept Resizable = requires(T value) {
  value.resize(0);
  value.data();
};

// Stands for an initialiser of any type, in expressions that are never evaluated. The operator still needs a body,
// since Clang instantiates std::optional's constructor with it.
struct AnyMember {
  template <typename T>
  operator T() const {
    std::abort();
  }
};

// The most initialisers that T{...} accepts.
template <typename T, typename... Initialisers>
constexpr int CountMembers() {
  if constexpr (requires { T{Initialisers{}..., AnyMember{}}; }) {
    return CountMembers<T, Initialisers..., AnyMember>();
  } else {
    return sizeof...(Initialisers);
  }
}

// References to all members of a struct. A structured binding compiles only if it names every member, so a wrong count
// is a compile error and cannot lose data.
template <typename T>
auto MembersOf(T& value) {
  static_assert(std::is_aggregate_v<T>, "a message between ranks must be a plain struct");
  constexpr int kCount = CountMembers<std::remove_const_t<T>>();
  static_assert(kCount <= 16, "a message between ranks has at most 16 members; group some in a struct");
#define MOIETY_MEMBERS(count, ...)   \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = value;     \
    return std::tie(__VA_ARGS__);    \
  }
  MOIETY_MEMBERS(1, a)
  MOIETY_MEMBERS(2, a, b)
  MOIETY_MEMBERS(3, a, b, c)
  MOIETY_MEMBERS(4, a, b, c, d)
  MOIETY_MEMBERS(5, a, b, c, d, e)
  MOIETY_MEMBERS(6, a, b, c, d, e, f)
  MOIETY_MEMBERS(7, a, b, c, d, e, f, g)
  MOIETY_MEMBERS(8, a, b, c, d, e, f, g, h)
  MOIETY_MEMBERS(9, a, b, c, d, e, f, g, h, i)
  MOIETY_MEMBERS(10, a, b, c, d, e, f, g, h, i, j)
  MOIETY_MEMBERS(11, a, b, c, d, e, f, g, h, i, j, k)
  MOIETY_MEMBERS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  MOIETY_MEMBERS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  MOIETY_MEMBERS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  MOIETY_MEMBERS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  MOIETY_MEMBERS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
#undef MOIETY_MEMBERS
}

template <typename T>
void Write(const T& value, std::string& out) {
  if constexpr (std::is_empty_v<T>) {
    return;
  } else if constexpr (std::is_trivially_copyable_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (Resizable<T>) {
    Write(value.size(), out);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type));
    } else {
      for (const auto& item : value) Write(item, out);
    }
  } else if constexpr (requires { value.has_value(); }) {
    Write(value.has_value(), out);
    if (value) Write(*value, out);
  } else {
    std::apply([&out](const auto&... member) { (Write(member, out), ...); }, MembersOf(value));
  }
}

inline void ReadBytes(std::string_view& in, void* out, size_t bytes) {
  MOIETY_CHECK(bytes <= in.size(), "a message between ranks is cut short");
  if (bytes > 0) std::memcpy(out, in.data(), bytes);
  in.remove_prefix(bytes);
}

// Reads one value from the front of `in`, and advances `in` past it.
template <typename T>
void Read(std::string_view& in, T& value) {
  if constexpr (std::is_empty_v<T>) {
    return;
  } else if constexpr (std::is_trivially_copyable_v<T>) {
    ReadBytes(in, &value, sizeof(T));
  } else if constexpr (Resizable<T>) {
    size_t size = 0;
    Read(in, size);
    value.resize(size);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      ReadBytes(in, value.data(), size * sizeof(typename T::value_type));
    } else {
      for (auto& item : value) Read(in, item);
    }
  } else if constexpr (requires { value.has_value(); }) {
    bool present = false;
    Read(in, present);
    value.reset();
    if (present) Read(in, value.emplace());
  } else {
    std::apply([&in](auto&... member) { (Read(in, member), ...); }, MembersOf(value));
  }
}

template <typename T>
std::string Encode(const T& value) {
  std::string out;
  Write(value, out);
  return out;
}

template <typename T>
T Decode(std::string_view in) {
  T value{};
  Read(in, value);
  return value;
}

}  // namespace moiety::wire
