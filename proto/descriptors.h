/* Every schema that the server serves, comments included, as the FileDescriptorSet that protoc made of them. */
#ifndef HX_PROTO_DESCRIPTORS_H
#define HX_PROTO_DESCRIPTORS_H

#include <stddef.h>
#include <stdint.h>

extern const uint8_t hx_descriptor_set[];
extern const size_t hx_descriptor_set_bytes;

#endif
