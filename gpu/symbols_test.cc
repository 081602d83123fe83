// Checks the function tables against NVIDIA's own libraries, which load without a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "gpu/driver.h"
#include "gpu/nccl.h"

namespace gradbus::gpu {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SymbolsTest, TheDriverExportsEveryFunction) {
  void* stub = dlopen("external/conda/libcuda_stub.so", RTLD_NOW);
  ASSERT_NE(stub, nullptr);
  EXPECT_STREQ(Driver(stub).missing, nullptr);
}

TEST(SymbolsTest, NcclExportsEveryFunction) {
  EXPECT_EQ(Nccl("external/conda/libnccl.so.2").version, NCCL_VERSION_CODE);
}

TEST(SymbolsTest, NamesWhatIsMissing) {
  EXPECT_THAT([] { Driver(dlopen("libm.so.6", RTLD_NOW)).CheckComplete(); },
              ThrowsMessage<Error>(HasSubstr("the CUDA driver lacks cu")));
  EXPECT_THAT([] { Nccl("libm.so.6"); }, ThrowsMessage<Error>(HasSubstr("lacks nccl")));
  EXPECT_THAT([] { Nccl("/no/such.so"); }, ThrowsMessage<Error>(HasSubstr("/no/such.so")));
}

}  // namespace
}  // namespace gradbus::gpu
