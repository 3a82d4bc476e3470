#include "core/utf8.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

namespace moiety {
namespace {

using namespace std::string_literals;

TEST(Utf8Text, DropsOnlyALeadingByteOrderMark) {
  for (const std::string& text : {""s, "plain\r\n\t"s, "é 专家 🙂"s, "x\xEF\xBB\xBF"s}) {
    EXPECT_EQ(Utf8Text(text).value(), text);
    EXPECT_EQ(Utf8Text("\xEF\xBB\xBF" + text).value(), text);
  }
}

TEST(Utf8Text, RefusesOtherEncodingsAndSaysHowToConvertThem) {
  // Latin-1, a cut character, an overlong form, a surrogate, beyond U+10FFFF, and UTF-16 with and without its mark.
  for (const std::string& bytes :
       {"caf\xE9 "s, "\xE4\xB8"s, "\xC0\xAF"s, "\xED\xA0\x80"s, "\xF4\x90\x80\x80"s, "\xFF\xFEx\0"s, "x\0y\0"s}) {
    EXPECT_THAT(std::string(Utf8Text(bytes).status().message()), testing::HasSubstr("iconv -f")) << bytes;
  }
}

}  // namespace
}  // namespace moiety
