/* The client's call for the server's metrics. */
#include "base/error.h"
#include "client/connection.h"

hx_status hx_client_stats(hx_client *client, hx_client_metric_visitor *visit, void *user)
{
    Helixkv__V1__StatsRequest request = HELIXKV__V1__STATS_REQUEST__INIT;
    ProtobufCMessage *message;
    HX_TRY(hx_client_call(client, HX_STORE_METHOD("Stats"), &request.base, &helixkv__v1__stats_response__descriptor,
                          &message));
    const Helixkv__V1__StatsResponse *response = (const Helixkv__V1__StatsResponse *)message;
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < response->n_metrics; i++)
        status = visit(user, response->metrics[i]->key, response->metrics[i]->value);
    hx_message_free(message);
    return status;
}
