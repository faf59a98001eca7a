/* The vectors of docs/reference/formats.md. test_format.py derives them independently. */
#include "base/hex.h"
#include "kvstore/schema/spec.h"
#include "tests/support/check.h"

static hx_key expect(hx_key key, const char *hex)
{
    char text[2 * HX_KEY_BYTES + 1];
    hx_hex_format(key.bytes, sizeof key.bytes, text);
    assert_string_equal(text, hex);
    return key;
}

TEST(keys_match_the_published_vectors)
{
    uint32_t tokens[32];
    for (uint32_t i = 0; i < 32; i++)
        tokens[i] = i;
    hx_namespace_spec spec = {hx_fingerprint_of_name("demo"), 30, 3, 64, 16, HX_FP16, .tenant = ""};
    expect(spec.fingerprint, "0fcf6facf845e66133a99024abd4b4e9bcaa6b79012d44710dcd63424061f6c5");
    hx_key digest = expect(hx_spec_digest(&spec), "4da6677d727744c635eaed3f20da736d08319cc8b53778cf1376d2a6bb92eca8");
    hx_key root =
        expect(hx_key_root(&digest, NULL, 0), "c09243b100d0e56ab06d4824362177577d9427fc48c8dc510473c4878874b9bc");
    hx_key first = expect(hx_key_child(&root, tokens, 16, NULL, 0),
                          "1680bddb9898bf989bae163297a94f53ebf2ff625fe5022a29476532840f3266");
    expect(hx_key_child(&first, tokens + 16, 16, NULL, 0),
           "02d2a2e8dfd941dff2b6e22f417af0e84854c7ccd40b7f7baf2806199bc85c4e");
    root = hx_key_root(&digest, "pepper", 6);
    expect(hx_key_child(&root, tokens, 16, NULL, 0),
           "f652da00b0298c800b0ce4341a751313269c632e1b7d70fe8d0e7cafe74897bb");
    expect(hx_key_child(&first, tokens, 16, "x", 1),
           "f5d9a294ddd66747ec1d85b4a8d8434f5c453d7e2a29fc39a1bdcfc07762f9ee");

    assert_ok(hx_spec_opaque(4096, &spec));
    spec.fingerprint = hx_fingerprint_of_name("demo");
    digest = expect(hx_spec_digest(&spec), "669f1120f2c1209f83f5edefcb8127e5cbb161e93b275f5e323e9289e5b9cf8e");
    root = hx_key_root(&digest, NULL, 0);
    expect(hx_key_opaque(&root, "page-1", 6), "4c8ef892fbb6ce20fa63309a271cec04b50e23dc52ffa54343b7de04df0a1cbb");
}

TEST(impossible_geometries_are_refused)
{
    assert_fails(hx_spec_check(&(hx_namespace_spec){{{0}}, 0, 8, 128, 16, HX_FP16, .tenant = ""}), HX_INVALID,
                 "layers");
    assert_fails(hx_spec_check(&(hx_namespace_spec){{{0}}, 1, 8, 128, 16, (hx_dtype)9, .tenant = ""}), HX_INVALID,
                 "dtype");
    assert_fails(hx_spec_check(&(hx_namespace_spec){{{0}}, 1024, 1024, 65536, 4096, HX_FP32, .tenant = ""}), HX_INVALID,
                 "64 MiB");
    assert_ok(hx_spec_check(&(hx_namespace_spec){{{0}}, 64, 8, 128, 256, HX_FP16, .tenant = ""}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(keys_match_the_published_vectors),
                                       cmocka_unit_test(impossible_geometries_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
