// Messages and descriptors that the library would never send.
#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/support/node_test_fixture.h"
#include "tests/support/raw_client.h"

namespace gradbus::test {
namespace {

using testing::HasSubstr;

using ProtocolTest = NodeTest;

TEST_F(ProtocolTest, ABadDescriptorFailsItsGroupAndNamesItsRank) {
  struct Case {
    std::function<void(shm::OpDescriptor&, shm::TensorDescriptor&, uint64_t&)> spoil;
    gradbus_status status;
    const char* text;
  };
  const std::vector<Case> cases = {
      {[](auto& op, auto&, auto&) { op.tag = shm::SlotTag::kTensor; }, GRADBUS_INVALID_ARGUMENT,
       "slot 0"},
      {[](auto&, auto& t, auto&) { t.tag = shm::SlotTag::kOp; }, GRADBUS_INVALID_ARGUMENT,
       "slot 1"},
      {[](auto&, auto&, auto& slots) { slots = 1; }, GRADBUS_INVALID_ARGUMENT, "slot 0"},
      {[](auto&, auto&, auto& slots) { slots = UINT64_MAX; }, GRADBUS_INVALID_ARGUMENT, "slot 0"},
      {[](auto& op, auto&, auto&) { op.spec.output_type = DataType{99}; }, GRADBUS_INVALID_ARGUMENT,
       "the output type is 99"},
      {[](auto&, auto& t, auto&) { t.count = uint64_t{1} << 62; }, GRADBUS_INVALID_ARGUMENT,
       "holds at most"},
      {[](auto&, auto& t, auto&) { t.input.buffer = 8; }, GRADBUS_OUT_OF_RANGE, "in no buffer"},
      {[](auto&, auto& t, auto&) { t.output.offset = UINT64_MAX - 3; }, GRADBUS_OUT_OF_RANGE,
       "the output of tensor 0 is out of range"},
  };
  for (const Case& test : cases) {
    RawClient raw(socket());
    raw.Greet();
    shm::Import import;
    import.buffer = 7;
    ASSERT_EQ(raw.ErrorFrom(import, shm::Segment::CreateFile("buffer", 64).get()), "");
    const shm::Channel channel = raw.Join(ticket());
    Group group = Join(0, 2);
    std::vector<float> data(16);
    const Fence fence = group.AllReduce(data);

    shm::OpDescriptor op;
    op.spec.kind = OpKind::kAllReduce;
    op.tensor_count = 1;
    shm::TensorDescriptor tensor;
    tensor.count = 16;
    tensor.input.buffer = tensor.output.buffer = 7;
    uint64_t slots = 2;
    test.spoil(op, tensor, slots);
    channel.WriteSlot(0, op);
    channel.WriteSlot(1, tensor);
    raw.Publish(channel, slots);
    EXPECT_THAT(WaitingFor(fence), FailsWith(test.status, {1}, test.text));
  }
}

TEST_F(ProtocolTest, MapsNothingThatCouldShrink) {
  RawClient raw(socket());
  raw.Greet();
  shm::Import import;
  import.buffer = 1;
  const UniqueFd unsealed(memfd_create("unsealed", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(unsealed.get(), 4096), 0);
  EXPECT_THAT(raw.ErrorFrom(import, unsealed.get()), HasSubstr("sealed against shrinking"));
  EXPECT_THAT(raw.ErrorFrom(import), HasSubstr("sealed against shrinking"));

  shm::Join join;
  join.world_size = 1;
  EXPECT_THAT(raw.ErrorFrom(join, shm::Segment::CreateFile("short", 4096).get()),
              HasSubstr("the channel has 4096 bytes"));
}

TEST_F(ProtocolTest, RefusesGpuMemoryThatIsNotWhole) {
  RawClient raw(socket());
  raw.Greet();
  const UniqueFd file = shm::Segment::CreateFile("part", 64);
  shm::ImportGpu import;
  import.buffer = 1;
  import.parts = 3;
  EXPECT_THAT(raw.ErrorFrom(import), HasSubstr("part 0 of 3"));
  EXPECT_EQ(raw.ErrorFrom(import, file.get()), "");
  import.part = 2;
  EXPECT_THAT(raw.ErrorFrom(import, file.get()), HasSubstr("part 2 of 3"));
  import.parts = 0;
  EXPECT_THAT(raw.ErrorFrom(import),
              testing::AnyOf(HasSubstr("there is no CUDA driver"), HasSubstr("does not start"),
                             HasSubstr("cannot see GPU-00000000-")));
}

TEST_F(ProtocolTest, ADaemonRefusesALibraryOfAnotherProtocolAndNamesBothVersions) {
  shm::Hello hello;
  hello.protocol = 0;
  hello.version = decltype(hello.version)::Of("9.9.9");
  EXPECT_THAT(RawClient(socket()).ErrorFrom(hello),
              HasSubstr("libgradbus \"9.9.9\" and gradbusd \"" + std::string(gradbus_version()) +
                        "\" speak different protocols; install the same version of both, and "
                        "restart the daemon"));
}

TEST_F(ProtocolTest, ALibraryRefusesADaemonOfAnotherProtocolAndNamesBothVersions) {
  const std::string path = folder() + "/other.sock";
  const UniqueFd listener(::socket(AF_UNIX, SOCK_SEQPACKET, 0));
  const sockaddr_un address = shm::SocketAddress(path);
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  const Process other([&] {
    shm::HelloReply reply;
    reply.protocol = shm::kProtocol - 1;
    reply.version = decltype(reply.version)::Of("0.0.1");
    shm::Send(accept(listener.get(), nullptr, nullptr), reply, eventfd(0, 0));
    Linger();
  });
  EXPECT_THAT([&] { const Client client(path); },
              FailsWith(GRADBUS_UNSUPPORTED, {},
                        std::string(gradbus_version()) +
                            "\" and gradbusd \"0.0.1\" speak different protocols; install the same "
                            "version of both, and restart the daemon"));
}

TEST_F(ProtocolTest, RefusesMessagesThatAreUnknownOrOutOfTurn) {
  RawClient raw(socket());
  raw.Greet();
  shm::Leave future;
  future.type = shm::MessageType{77};
  EXPECT_THAT(raw.ErrorFrom(future), HasSubstr("does not know message 77"));
  EXPECT_THAT(raw.ErrorFrom(shm::Poll()), HasSubstr("no request is pending"));
  EXPECT_EQ(raw.Exchange(shm::AwaitUnmapping()).type(), shm::MessageType::kPending);
  EXPECT_THAT(raw.ErrorFrom(shm::AwaitUnmapping()), HasSubstr("an earlier request is pending"));
  EXPECT_EQ(raw.ErrorFrom(shm::Poll()), "");
  EXPECT_THAT(RawClient(socket()).ErrorFrom(shm::Leave()), HasSubstr("must begin with a hello"));
}

TEST_F(ProtocolTest, ADaemonWithoutDescriptorsSaysSoAndRecovers) {
  rlimit usual{};
  ASSERT_EQ(prlimit(daemon().pid(), RLIMIT_NOFILE, nullptr, &usual), 0);
  // A session takes three descriptors, and each of them gets its turn at being the one too many.
  for (const rlim_t limit : {40, 41, 42}) {
    const rlimit scarce = {limit, usual.rlim_max};
    ASSERT_EQ(prlimit(daemon().pid(), RLIMIT_NOFILE, &scarce, nullptr), 0);
    std::vector<Client> clients;
    EXPECT_THAT(
        [&] {
          while (clients.size() < limit) clients.emplace_back(socket());
        },
        FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {}, "out of file descriptors"));
  }
  ASSERT_EQ(prlimit(daemon().pid(), RLIMIT_NOFILE, &usual, nullptr), 0);
}

}  // namespace
}  // namespace gradbus::test
