unusable: '提议器的 {replies} 条回复中有 {count} 条无法使用。例如：{why}。'
no_place_for_examples: '没有任何部分可以加入示例，`random-examples` 未做任何尝试。请改用 native 策略；若要允许在技能或指令文件中加入示例，请设置 `search.examples`。'
proposer_useless: '提议器没有起作用：它的 {replies} 条回复都没有带来更好的提示词。如果这个模型偏弱，请在 `proposer` 中换一个更强的。'
no_gain_blind: '在提议器没有读过的 {cases:d} 条训练用例上，没有哪次改写表现得更好。只适用于已读用例的规则，对新用例没有帮助。'
