// Cuts a batch's attention into tasks. No cut changes a bit, since each query has its own softmax.
#pragma once

#include <algorithm>
#include <vector>

#include "layout.h"
#include "view.h"

namespace steady {

// Some of one sequence's queries for a KV head, numbered token by token.
struct Queries {
    const int32_t* block_table;
    int first_token, first, count;
    int past_tiles;  // whole tiles that lie before all of them
};

// Queries that one task serves. Their tables agree on `shared_tiles`, which it reads just once.
struct Span {
    int kv_head, first_part, parts, shared_tiles;
};

class AttentionPlan {
  public:
    // `most` is the number of queries in a task.
    AttentionPlan(const std::vector<Queries>& sequences, int kv_heads, int most) : kv_heads(kv_heads), most(most) {
        std::vector<Queries> few;
        for (const Queries& all : sequences) {
            if (all.past_tiles && 2 * all.count <= most) {
                few.push_back(all);
            } else {
                split(all);
            }
        }
        std::sort(few.begin(), few.end(), by_blocks);
        for (auto next = few.cbegin(); next != few.cend();) next = join(next, few.cend());
    }

    std::vector<Queries> parts;
    std::vector<Span> spans;

  private:
    using Cursor = std::vector<Queries>::const_iterator;

    const int kv_heads, most;

    static int common_blocks(const Queries& a, const Queries& b) {
        const int32_t* end = a.block_table + std::min(a.past_tiles, b.past_tiles) * kTileBlocks;
        return int(std::mismatch(a.block_table, end, b.block_table).first - a.block_table);
    }

    // Makes neighbours of sequences with a prefix in common.
    static bool by_blocks(const Queries& a, const Queries& b) {
        return std::lexicographical_compare(a.block_table, a.block_table + a.past_tiles * kTileBlocks,
                                            b.block_table, b.block_table + b.past_tiles * kTileBlocks);
    }

    void split(const Queries& all) {
        const int first_part = int(parts.size());
        for (int first = 0; first < all.count; first += most) {
            parts.push_back({all.block_table, all.first_token, first, std::min(most, all.count - first), 0});
        }
        for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
            for (int part = first_part; part < int(parts.size()); ++part) spans.push_back({kv_head, part, 1, 0});
        }
    }

    // Takes one sequence, and those after it for as long as each saves more reading of tiles.
    Cursor join(Cursor next, Cursor end) {
        const Queries& leader = *next++;
        Span span{0, int(parts.size()), 1, 0};
        parts.push_back(leader);
        for (int count = leader.count; next != end && count + next->count <= most; ++next) {
            int tiles = common_blocks(leader, *next) / kTileBlocks;
            if (span.parts > 1) tiles = std::min(tiles, span.shared_tiles);
            if (tiles * span.parts <= span.shared_tiles * (span.parts - 1)) break;
            parts.push_back(*next);
            count += next->count;
            span.shared_tiles = tiles;
            ++span.parts;
        }
        for (; span.kv_head < kv_heads; ++span.kv_head) spans.push_back(span);
        return next;
    }
};

}  // namespace steady
