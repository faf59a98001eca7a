#include "kvstore/policy/history.h"

#include "base/arith.h"

#include <math.h>
#include <stdlib.h>

enum { SETS = 1 << 15, WAYS = 8, TICK_BITS = 28, RARE_FORKS = 4, UPDATE_TICKS = 128 };
enum { UNIT_TOKENS = 512, WEIGHT_TOKENS = 8192, PAUSE_BLOCKS = 32 };
enum { POINTS = 3 }; /* where a request resumes, where it parts from another, and where it ends */
/* A request starts afresh, forks from a prefix that few or many have forked from, or continues a line of turns. */
enum { FRESH, RARE_FORK, COMMON_FORK, SECOND_TURN };

/* A remembered key. */
typedef struct landmark {
    uint32_t tag;
    uint32_t tick : TICK_BITS;       /* of its last use */
    uint32_t forks : 32 - TICK_BITS; /* or, for a resume point, its place in that request's `point_kinds` */
} landmark;

/* A request's blocks are watched in two parts: `first` to `known`, and `known` to `blocks`. Those
 * before `first` are in wider use, and would say nothing about this request. */
typedef struct request {
    uint32_t first, known, blocks;
    uint32_t taken; /* leading blocks that later requests have used */
    uint32_t block_tokens;
    uint8_t point_kinds[POINTS];
    uint8_t idle_points; /* a bit for each */
    uint8_t turns;
    uint8_t lineage : 4, growth : 4;
} request;

struct hx_history {
    landmark landmarks[SETS][WAYS];
    request requests[HX_HORIZON_TICKS];
    uint32_t idle_sums[HX_HORIZON_TICKS]; /* a Fenwick tree over the requests' blocks that are not taken */
    hx_odds odds, point_odds;
    uint64_t now, updated, points_updated;
    bool has_points, learns;
};

hx_history *hx_history_create(bool learns)
{
    hx_history *history = calloc(1, sizeof *history);
    if (history) {
        history->learns = learns;
        hx_odds_update(&history->odds, 0);
        history->point_odds = history->odds;
    }
    return history;
}

uint64_t hx_history_now(const hx_history *history)
{
    return history->now;
}

const hx_odds *hx_history_odds(const hx_history *history, bool of_points)
{
    return of_points ? &history->point_odds : &history->odds;
}

/* ---- Landmarks */

static uint32_t tag_of(uint64_t hash)
{
    return (uint32_t)(hash >> 32) | 1;
}

static uint32_t age_of(const hx_history *history, const landmark *mark)
{
    return mark->tag ? (uint32_t)(history->now - mark->tick) % (1U << TICK_BITS) : UINT32_MAX;
}

/* Its way in the hash's set, or WAYS. One that is about to pass the horizon is as good as gone. */
static unsigned find(const hx_history *history, uint64_t hash)
{
    const landmark *set = history->landmarks[hash % SETS];
    unsigned way = 0;
    while (way < WAYS && (set[way].tag != tag_of(hash) || age_of(history, &set[way]) >= HX_HORIZON_TICKS - 1))
        way++;
    return way;
}

static landmark *landmark_of(const hx_history *history, uint64_t hash)
{
    unsigned way = find(history, hash);
    return way < WAYS ? (landmark *)&history->landmarks[hash % SETS][way] : NULL;
}

static uint64_t tick_of(const hx_history *history, const landmark *mark)
{
    return history->now - age_of(history, mark);
}

/* One that is there already keeps its tick. */
static landmark *remember(hx_history *history, uint64_t hash, uint64_t tick)
{
    landmark *set = history->landmarks[hash % SETS], *oldest = set, *known = landmark_of(history, hash);
    if (known)
        return known;
    for (landmark *mark = set; mark < set + WAYS; mark++)
        oldest = age_of(history, mark) > age_of(history, oldest) ? mark : oldest;
    *oldest = (landmark){tag_of(hash), tick % (1U << TICK_BITS), 0};
    return oldest;
}

static uint64_t hash_of(const hx_path_keys *keys, uint32_t blocks, bool of_point)
{
    return of_point ? hx_mix(hx_path_hash(keys, blocks - 1)) : hx_path_hash(keys, blocks - 1);
}

/* The deepest landmark within `*blocks`, which it lowers to there; or NULL. */
static landmark *walk_back(const hx_history *history, const hx_path_keys *keys, bool of_point, uint32_t *blocks)
{
    for (uint32_t start = *blocks, asked = start; *blocks > 0; --*blocks) {
        /* Most walks end at once, so it looks further ahead the longer one lasts. */
        for (uint32_t ahead = HX_MIN(4 * (start - *blocks), PAUSE_BLOCKS); asked && asked + ahead > *blocks; asked--) {
            const landmark *set = history->landmarks[hash_of(keys, asked, of_point) % SETS];
            __builtin_prefetch(set);
            __builtin_prefetch(set + WAYS - 1);
        }
        if (keys->pause && *blocks % PAUSE_BLOCKS == 0)
            keys->pause(keys->context);
        landmark *mark = landmark_of(history, hash_of(keys, *blocks, of_point));
        if (mark)
            return mark;
    }
    return NULL;
}

/* Forks come mostly near either end of what a request added, so landmarks thin out towards the middle. A fork that
 * is placed too early gets its own landmarks from there on, so the next from the same prefix is placed better. */
static void leave_landmarks(hx_history *history, const hx_path_keys *keys, uint32_t known)
{
    for (uint32_t step = 1; step <= keys->blocks - known; step *= 2) {
        remember(history, hx_path_hash(keys, known + step - 1), history->now);
        remember(history, hx_path_hash(keys, keys->blocks - step), history->now);
    }
}

uint32_t hx_history_match(const hx_history *history, const hx_path_keys *keys, uint64_t *tick_out)
{
    uint32_t known = keys->blocks;
    const landmark *mark = walk_back(history, keys, false, &known);
    *tick_out = mark ? tick_of(history, mark) : 0;
    return known;
}

void hx_history_mark(hx_history *history, const hx_path_keys *keys, uint32_t blocks, uint64_t tick)
{
    if (blocks)
        remember(history, hash_of(keys, blocks, false), tick);
}

/* ---- Requests */

static request *request_at(hx_history *history, uint64_t tick)
{
    return &history->requests[tick % HX_HORIZON_TICKS];
}

static void count_idle(hx_history *history, uint64_t tick, int64_t blocks)
{
    for (size_t at = tick % HX_HORIZON_TICKS; at < HX_HORIZON_TICKS; at |= at + 1)
        history->idle_sums[at] += (uint32_t)blocks;
}

static uint32_t idle_before(const hx_history *history, size_t slot)
{
    uint32_t sum = 0;
    for (; slot > 0; slot &= slot - 1)
        sum += history->idle_sums[slot - 1];
    return sum;
}

/* How many different blocks have been used since a tick. */
static uint32_t blocks_since(const hx_history *history, uint64_t tick)
{
    size_t from = tick % HX_HORIZON_TICKS + 1, to = history->now % HX_HORIZON_TICKS + 1;
    return idle_before(history, to) - idle_before(history, from) +
           (from > to ? idle_before(history, HX_HORIZON_TICKS) : 0);
}

/* The weight of one of its parts that lies before `end` and is still idle. A part weighs the root of its length: a long
 * one matters more than a short one, but is still a single observation. */
static float idle_weight(const request *past, bool added, uint32_t end)
{
    uint32_t first = added ? past->known : past->first, last = added ? past->blocks : past->known;
    uint32_t from = HX_MAX(first, past->taken), to = HX_MIN(last, end);
    return from < to ? (float)(to - from) / sqrtf((float)(last - first) * WEIGHT_TOKENS / (float)past->block_tokens)
                     : 0;
}

static void enter_band(hx_history *history, const request *past, unsigned band)
{
    for (int added = 0; added < 2; added++) {
        float weight = idle_weight(past, added, past->blocks);
        if (weight > 0)
            hx_odds_enter(&history->odds, hx_kind(added, past->lineage, past->growth), band, weight);
    }
    for (unsigned point = 0; point < POINTS; point++)
        if (past->idle_points >> point & 1)
            hx_odds_enter(&history->point_odds, past->point_kinds[point], band, 1);
}

static void advance(hx_history *history)
{
    history->now++;
    for (unsigned band = 1; band <= HX_BANDS && hx_band_start(band) < history->now; band++)
        enter_band(history, request_at(history, history->now - hx_band_start(band)), band);
    request *forgotten = request_at(history, history->now);
    count_idle(history, history->now, (int64_t)forgotten->taken - forgotten->blocks);
    *forgotten = (request){0};
    if (!history->learns)
        return;
    uint64_t ticks = history->now - history->updated;
    if (ticks >= HX_MIN(UPDATE_TICKS, history->now / 16)) {
        hx_odds_update(&history->odds, (uint32_t)ticks);
        history->updated = history->now;
    } else if (history->has_points && history->points_updated < history->updated) { /* not both in one call */
        hx_odds_update(&history->point_odds, (uint32_t)HX_MIN(history->now - history->points_updated, UPDATE_TICKS));
        history->points_updated = history->now;
    }
}

static void take(hx_history *history, uint64_t tick, uint32_t blocks, bool reused)
{
    request *past = request_at(history, tick);
    blocks = HX_MIN(blocks, past->blocks);
    for (int added = 0; added < 2; added++) {
        float weight = idle_weight(past, added, blocks);
        if (weight > 0)
            hx_odds_leave(&history->odds, hx_kind(added, past->lineage, past->growth), history->now - tick, weight,
                          reused);
    }
    if (blocks > past->taken) {
        count_idle(history, tick, (int64_t)past->taken - blocks);
        past->taken = blocks;
    }
}

/* Takes the leading blocks from the requests that last used them, for the one at `tick`. */
static void take_over(hx_history *history, const hx_path_keys *keys, uint32_t blocks, uint64_t tick, bool reused)
{
    for (landmark *mark; (mark = walk_back(history, keys, false, &blocks)); blocks--) {
        if (tick_of(history, mark) >= tick)
            continue;
        take(history, tick_of(history, mark), blocks, reused);
        mark->tick = tick % (1U << TICK_BITS);
    }
}

/* ---- Resume points */

enum { UNWATCHED = POINTS };

static void take_point(hx_history *history, landmark *mark, bool reused)
{
    request *past = request_at(history, tick_of(history, mark));
    if (mark->forks != UNWATCHED && past->idle_points >> mark->forks & 1) {
        hx_odds_leave(&history->point_odds, past->point_kinds[mark->forks], age_of(history, mark), 1, reused);
        past->idle_points &= (uint8_t) ~(1U << mark->forks);
    }
    mark->forks = UNWATCHED;
}

void hx_history_watch_point(hx_history *history, const hx_path_keys *keys, uint32_t blocks, uint64_t tick, uint8_t kind)
{
    uint64_t hash = hash_of(keys, blocks, true), age = history->now - tick;
    landmark *mark = landmark_of(history, hash);
    if (age >= HX_HORIZON_TICKS - 1 || (mark && tick_of(history, mark) > tick))
        return;
    if (mark)
        take_point(history, mark, false);
    request *own = request_at(history, tick);
    unsigned point = (unsigned)__builtin_ctz(~(unsigned)own->idle_points);
    *remember(history, hash, tick) = (landmark){tag_of(hash), tick % (1U << TICK_BITS), point};
    if (point == UNWATCHED)
        return;
    history->has_points = true;
    own->point_kinds[point] = kind;
    own->idle_points |= (uint8_t)(1U << point);
    hx_odds_watch(&history->point_odds, kind, age, 1);
}

/* ---- New requests */

/* 0 for 0, then 1 for 1, 2 for 2, 3 for 3 and 4, 4 for 5 to 8, and so on. */
static unsigned magnitude(uint64_t value, unsigned most)
{
    unsigned bits = value < 2 ? (unsigned)value : 65 - (unsigned)__builtin_clzll(value - 1);
    return HX_MIN(bits, most);
}

static hx_visit record(hx_history *history, const hx_path_keys *keys, request next)
{
    uint64_t added_tokens = (uint64_t)(keys->blocks - next.known) * keys->block_tokens;
    next.blocks = keys->blocks;
    next.block_tokens = keys->block_tokens;
    next.taken = 0;
    next.growth = (uint8_t)magnitude(hx_div_up(added_tokens, UNIT_TOKENS), HX_GROWTHS - 1);
    next.idle_points = 0;
    enter_band(history, &next, 0);
    next.idle_points = request_at(history, history->now)->idle_points; /* they stay with the tick of their use */
    *request_at(history, history->now) = next;
    count_idle(history, history->now, next.blocks);
    return (hx_visit){.tick = history->now,
                      .blocks = next.blocks,
                      .known = next.known,
                      .shared = next.turns == 1 && next.known < next.blocks ? next.known : next.first,
                      .known_kind = hx_kind(false, next.lineage, next.growth),
                      .added_kind = hx_kind(true, next.lineage, next.growth)};
}

/* A request continues an earlier one if it has most of what was that one's own, and is the first to grow from there. */
static request descend(hx_history *history, const hx_path_keys *keys, uint32_t known, uint64_t tick)
{
    const request *past = request_at(history, tick);
    landmark *mark = landmark_of(history, hash_of(keys, known, false));
    uint32_t first = HX_MIN(past->taken, known - 1);
    request next = {.first = first, .known = known, .turns = 1};
    bool grows = known < keys->blocks;
    if (known + (known - first) >= past->blocks && !mark->forks) {
        next.turns = (uint8_t)HX_MIN(past->turns + 1, UINT8_MAX);
        next.lineage = (uint8_t)(SECOND_TURN - 2 + magnitude(next.turns, HX_LINEAGES - SECOND_TURN + 1));
    } else {
        next.lineage = mark->forks < RARE_FORKS ? RARE_FORK : COMMON_FORK;
    }
    mark->forks += grows && mark->forks < RARE_FORKS;
    return next;
}

hx_visit hx_history_add(hx_history *history, const hx_path_keys *keys)
{
    uint64_t tick;
    uint32_t known = hx_history_match(history, keys, &tick);
    request next = known ? descend(history, keys, known, tick) : (request){.turns = 1, .lineage = FRESH};
    advance(history);
    uint32_t distance = known ? blocks_since(history, tick) : 0, resumed = keys->has_points ? keys->blocks : 0;
    leave_landmarks(history, keys, known);
    hx_visit visit = record(history, keys, next);
    visit.reused = (hx_range){next.first, known - next.first};
    visit.distance_blocks = distance;
    take_over(history, keys, known, visit.tick, true);
    landmark *point = walk_back(history, keys, true, &resumed);
    if (point)
        take_point(history, point, true);
    return visit;
}

hx_visit hx_history_amend(hx_history *history, uint64_t tick, const hx_path_keys *keys)
{
    if (history->now - tick >= HX_HORIZON_TICKS - 1)
        return hx_history_add(history, keys);
    request next = *request_at(history, tick);
    take(history, tick, next.blocks, false);
    if (tick != history->now)
        advance(history);
    leave_landmarks(history, keys, next.blocks);
    hx_visit visit = record(history, keys, next);
    take_over(history, keys, keys->blocks, visit.tick, false);
    return visit;
}
