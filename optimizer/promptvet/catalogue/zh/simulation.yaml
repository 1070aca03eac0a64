out_of_turns: '{conversations:d} 段对话中有 {count:d} 段达到了 `simulated_user.max_turns` 的轮数上限，按现状评分。'
no_goal: '{count:d} 条用例没有“{field}”，因此只回复一次，不使用模拟用户。第一条在 {place}。'
