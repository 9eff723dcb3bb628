#include "routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace edge {
namespace {

// Moves the `count` best of `candidates` to the front, in order, and drops the others. Of equals, the first wins.
// Nothing is sorted, since damaged weights give NaNs, which have no order.
void keep_best(std::vector<int>& candidates, int count, const std::vector<float>& scores) {
    for (auto next = candidates.begin(); next < candidates.begin() + count; ++next) {
        auto best = next;
        for (auto other = next; other < candidates.end(); ++other) {
            if (scores[*other] > scores[*best] || (scores[*other] == scores[*best] && *other < *best)) best = other;
        }
        std::iter_swap(next, best);
    }
    candidates.resize(count);
}

void find_scores(const float* logits, bool sigmoid, std::vector<float>& scores) {
    const float largest = *std::max_element(logits, logits + scores.size());
    float sum = 0;
    for (size_t i = 0; i < scores.size(); ++i) {
        sum += scores[i] = sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - largest);
    }
    if (!sigmoid) std::ranges::for_each(scores, [&](float& score) { score /= sum; });
}

float group_score(const float* scores, int count, bool best_two) {
    float first = -INFINITY, second = -INFINITY;
    for (int i = 0; i < count; ++i) {
        second = std::max(second, std::min(first, scores[i]));
        first = std::max(first, scores[i]);
    }
    return best_two && count > 1 ? first + second : first;
}

}  // namespace

Routes route(const RoutingRule& rule, const Buffer& logits, const Vector* bias, const Vector* scales) {
    const int experts = logits.width;
    require(rule.groups_used >= 1 && rule.groups_used <= rule.groups && experts % rule.groups == 0,
            "the experts must form equal groups");
    const int group_size = experts / rule.groups;
    require(rule.used >= 1 && rule.used <= rule.groups_used * group_size, "too few experts to choose from");
    require(!bias || bias->size == experts, "a router's bias has a value for each expert");
    require(!scales || scales->size == experts, "there must be a scale for each expert");

    std::vector<std::vector<Routes::Visit>> visits(experts);
    std::vector<int> groups, chosen;
    std::vector<float> scores(experts), biased(experts), group_scores(rule.groups);
    for (int token = 0; token < logits.rows; ++token) {
        find_scores(logits.row(token), rule.sigmoid, scores);
        for (int i = 0; i < experts; ++i) biased[i] = scores[i] + (bias ? bias->data[i] : 0);
        for (int i = 0; i < rule.groups; ++i) group_scores[i] = group_score(&biased[i * group_size], group_size, bias);
        groups.resize(rule.groups);
        std::iota(groups.begin(), groups.end(), 0);
        keep_best(groups, rule.groups_used, group_scores);

        chosen.clear();
        for (int group : groups) {
            for (int i = 0; i < group_size; ++i) chosen.push_back(group * group_size + i);
        }
        keep_best(chosen, rule.used, biased);
        float sum = 1e-20f;
        for (int expert : chosen) sum += scores[expert];
        for (int expert : chosen) {
            const float scale = rule.scale * (scales ? scales->data[expert] : 1);
            visits[expert].push_back({token, scores[expert] / (rule.normalized ? sum : 1) * scale});
        }
    }

    Routes routes{logits.rows, {}, {}};
    for (int expert = 0; expert < experts; ++expert) {
        if (visits[expert].empty()) continue;
        routes.experts.push_back(expert);
        routes.visits.push_back(std::move(visits[expert]));
    }
    return routes;
}

}  // namespace edge
