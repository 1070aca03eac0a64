unusable: '提议器的 {replies} 条回复中有 {count} 条无法使用。例如：{why}。'
no_place_for_examples: '没有任何部分可以加入示例，`random-examples` 未做任何尝试。请改用 native 策略；若要允许在技能或指令文件中加入示例，请设置 `search.examples`。'
proposer_dropped: '已停用提议器：它的 {replies} 条回复花了 {calls} 次调用，都没有带来更好的提示词。如果这个模型偏弱，请在 `proposer` 中换一个更强的；如果它本来就很强，请调高 `budget.calls`：胜出之前，它只能用其中的一小部分。'
