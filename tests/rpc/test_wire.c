#include "base/arith.h"
#include "helixkv/v1/store.pb-c.h"
#include "rpc/transport/wire.h"
#include "tests/support/check.h"

#define PUT_REQUEST (&helixkv__v1__put_request__descriptor)
#define BYTES(literal) ((hx_span){(const uint8_t *)(literal), sizeof(literal) - 1})

/* Data that a later field replaces, an unknown field, the data, a chain, then `durable`. */
static const char odd_request[] = "\x7a\x03old"
                                  "\xf8\x07\x96\x01"
                                  "\x7a\x06"
                                  "blocks"
                                  "\x0a\x0e\x0a\x02ns\x12\x08\x01\0\0\0\xff\xff\xff\xff"
                                  "\x18\x01";

static hx_status decode(const ProtobufCMessageDescriptor *type, hx_span bytes, size_t *data_size_out)
{
    ProtobufCMessage *message;
    hx_cursor data;
    HX_TRY(hx_wire_decode(type, &bytes, 1, &message, &data));
    protobuf_c_message_free_unpacked(message, NULL);
    *data_size_out = data.size;
    return HX_OK;
}

static void check_odd_request(const hx_span *spans, size_t count)
{
    ProtobufCMessage *message;
    hx_cursor data;
    assert_ok(hx_wire_decode(PUT_REQUEST, spans, count, &message, &data));
    const Helixkv__V1__PutRequest *request = (const Helixkv__V1__PutRequest *)message;
    assert_true(request->durable && request->data.len == 0);
    assert_string_equal(request->chain->namespace_, "ns");
    assert_int_equal(request->chain->n_token_ids, 2);
    assert_int_equal(request->chain->token_ids[1], UINT32_MAX);
    protobuf_c_message_free_unpacked(message, NULL);

    assert_int_equal(data.size, strlen("blocks"));
    for (const char *expected = strstr(odd_request, "blocks"); data.size;) {
        hx_span run = hx_cursor_take(&data, 4);
        assert_in_range(run.size, 1, 4);
        assert_ptr_equal(run.bytes, expected); /* so it was not copied */
        expected += run.size;
    }
}

TEST(a_message_reads_the_same_however_it_is_cut)
{
    hx_span all = BYTES(odd_request);
    for (size_t a = 0; a <= all.size; a++) {
        for (size_t b = a; b <= all.size; b++) {
            hx_span spans[] = {{all.bytes, a}, {all.bytes + a, b - a}, {all.bytes + b, all.size - b}};
            check_odd_request(spans, HX_COUNT(spans));
        }
    }
}

TEST(a_head_and_its_data_are_what_protobuf_c_would_write)
{
    static const size_t sizes[] = {1, 127, 128, 16383, 16384, 1 << 21};
    for (size_t i = 0; i < HX_COUNT(sizes); i++) {
        Helixkv__V1__GetResponse response = HELIXKV__V1__GET_RESPONSE__INIT;
        response.data = (ProtobufCBinaryData){sizes[i], test_alloc(sizes[i])};
        hx_data_head head = hx_wire_data_head(sizes[i], 0);
        uint8_t *packed = test_alloc(sizes[i] + sizeof head.bytes);
        assert_int_equal(protobuf_c_message_pack(&response.base, packed), head.size + sizes[i]);
        assert_memory_equal(packed, head.bytes, head.size);
        free(packed);
        free(response.data.data);
    }
}

TEST(only_messages_that_declare_data_have_any)
{
    size_t data_size = 1;
    assert_ok(decode(&helixkv__v1__get_request__descriptor, BYTES("\x7a\x03new"), &data_size));
    assert_int_equal(data_size, 0);
}

TEST(malformed_messages_are_refused)
{
    size_t size;
    assert_fails(decode(PUT_REQUEST, BYTES("\x7a\x05xyz"), &size), HX_INVALID, "PutRequest: field 15 is cut short");
    assert_fails(decode(PUT_REQUEST, BYTES("\x7a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"), &size), HX_INVALID,
                 "short");
    assert_fails(decode(PUT_REQUEST, BYTES("\x10\x80"), &size), HX_INVALID, "field 2 is cut short");
    assert_fails(decode(PUT_REQUEST, BYTES("\x02\0"), &size), HX_INVALID, "no valid tag");
    assert_fails(decode(PUT_REQUEST, BYTES("\xfa\x80\x80\x80\x80\x01\0"), &size), HX_INVALID, "no valid tag");
    assert_fails(decode(PUT_REQUEST, BYTES("\x0f"), &size), HX_INVALID, "wire type 7");
    assert_fails(decode(PUT_REQUEST, BYTES("\x78\x01"), &size), HX_INVALID, "does not have the type");
    assert_fails(decode(PUT_REQUEST, BYTES("\x0a\x02\x0a\x05\x18\x01\x18\x01\x18\x01"), &size), HX_INVALID, "short");
    assert_fails(decode(PUT_REQUEST, BYTES("\x0a\x05\x0a\x03x\0y"), &size), HX_INVALID, "namespace holds a NUL");
}

TEST(we_accept_nothing_that_protobuf_c_reads_otherwise)
{
    uint64_t seed = 1;
    size_t accepted = 0, data_size;
    for (int round = 0; round < 20000; round++) {
        size_t size = sizeof odd_request - 1 - test_random(&seed) % 3;
        uint8_t *bytes = memcpy(test_alloc(size), odd_request, size);
        bytes[test_random(&seed) % size] = (uint8_t)test_random(&seed);
        if (decode(PUT_REQUEST, (hx_span){bytes, size}, &data_size) == HX_OK) {
            Helixkv__V1__PutRequest *whole = helixkv__v1__put_request__unpack(NULL, size, bytes);
            require(whole && whole->data.len == data_size, "round %d", round);
            helixkv__v1__put_request__free_unpacked(whole, NULL);
            accepted++;
        }
        free(bytes);
    }
    assert_in_range(accepted, 1000, 19000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_message_reads_the_same_however_it_is_cut),
                                       cmocka_unit_test(a_head_and_its_data_are_what_protobuf_c_would_write),
                                       cmocka_unit_test(only_messages_that_declare_data_have_any),
                                       cmocka_unit_test(malformed_messages_are_refused),
                                       cmocka_unit_test(we_accept_nothing_that_protobuf_c_reads_otherwise)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
