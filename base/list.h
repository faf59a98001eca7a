/* An intrusive, circular, doubly linked list. The head is a link that belongs to no item. */
#ifndef HX_BASE_LIST_H
#define HX_BASE_LIST_H

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct hx_link {
    struct hx_link *prev, *next;
} hx_link;

#define HX_CONTAINER(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove `link`, and no other. */
#define HX_LIST_EACH(link, head)                                                                                       \
    for (hx_link * (link) = (head)->next, *link##_next = (link)->next; (link) != (head);                               \
         (link) = link##_next, link##_next = (link)->next)

static inline void hx_list_init(hx_link *head)
{
    head->prev = head->next = head;
}

static inline bool hx_list_empty(const hx_link *head)
{
    return head->next == head;
}

/* Puts `link` just before `place`; before the head is the end of the list. */
static inline void hx_list_insert_before(hx_link *place, hx_link *link)
{
    assert(place->prev);
    link->prev = place->prev;
    link->next = place;
    place->prev->next = link;
    place->prev = link;
}

static inline void hx_list_remove(hx_link *link)
{
    link->prev->next = link->next;
    link->next->prev = link->prev;
    hx_list_init(link);
}

#endif
