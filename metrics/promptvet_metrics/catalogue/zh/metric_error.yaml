metric: '指标“{name}”在用例 {case} 上出错：{cause}'
no_weight: '没有任何带权重的指标适用于用例 {case}'
judge_cut_short: '裁判“{model}”的回复两次被截断。请调高其 `params` 中的 `max_tokens`'
judge_unreadable: '裁判“{model}”两次都没有给出有效的判定；最后一次回复是 "{reply}"'
