/* The Adopt call: a member takes the blocks that it lacks of the paths that another offers, as unnamed cache. Any
 * thread may start an adoption, and one thread at a time may use it. */
#ifndef HX_CLUSTER_MOVES_ADOPTION_H
#define HX_CLUSTER_MOVES_ADOPTION_H

#include "cluster/data/throttle.h"
#include "cluster/membership/members.h"

/* What all of a node's adoptions share. */
typedef struct hx_adopter hx_adopter;
typedef struct hx_adoption hx_adoption;

/* Borrows its arguments. */
hx_status hx_adopter_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker, hx_throttle *intake,
                          hx_adopter **adopter_out);
/* Takes NULL. */
void hx_adopter_close(hx_adopter *adopter);
void hx_adopter_add_metrics(const hx_adopter *adopter, hx_metrics *metrics);

/* Answers the offer, which it borrows, and receives the bytes. If it wanted none, the call is over and `*adoption_out`
 * is NULL. */
hx_status hx_adoption_receive(hx_adopter *adopter, hx_call *call, const Helixkv__Internal__AdoptRequest *request,
                              hx_adoption **adoption_out);
/* Stores them durably. HX_BUSY if a delete has come since they were read. */
hx_status hx_adoption_store(hx_adoption *adoption, Helixkv__Internal__AdoptResponse *response);
void hx_adoption_free(hx_adoption *adoption);

#endif
