verdicts:
  confirmed: [已确认, "新版本更好。在搜索从未见过的 {cases} 条用例上，得分至少提高 {low:.3f}。"]
  cheaper: [已确认, "新版本成本更低。在搜索从未见过的 {cases} 条用例上，与旧版本的差距在约定范围内。"]
  no_worse: [已确认, "在搜索从未见过的 {cases} 条用例上，新版本不差于旧版本，差距在约定范围内。"]
  unsettled: [尚无定论, "搜索从未见过的 {cases} 条用例不足以证明新版本不差于旧版本，需要更多用例才能判断。"]
  tried: [仅在训练集上试用, "新版本只在 {cases} 条训练用例上试用过，这不构成证明。"]
  overfit: [过拟合, "新版本在用于调优的用例上表现良好，但这一提升未能在 {cases} 条新用例上重现。请保留旧版本。"]
  vetoed: [已否决, "最佳版本违反了必须遵守的规则。无论得分多高，都不应上线。"]
  regressed: [出现退步, "在搜索从未见过的 {cases} 条用例上，新版本整体或在某一类用例上更差。请保留旧版本。"]
  inconclusive: [尚无定论, "搜索从未见过的 {cases} 条用例不足以证明新版本更好，需要更多用例才能判断。"]
  unchanged: [无改进, "所有尝试都没有超过当前版本，请继续使用。"]
  passed: [通过, "当前版本在 {cases} 条用例上达到了门槛。"]
  failed: [未通过, "当前版本在 {cases} 条用例上未达到门槛。"]
  errors: [未完成评估, "{cases} 条用例中有部分未得到回答，结果不完整。"]
reasons: 详细依据
gain: 提升
gain_text: "留出集上的提升为 {mean:+.3f}，{level:.4g}% 区间为 {low:+.3f} 至 {high:+.3f}：{better} 条变好，{worse} 条变差。训练集上的提升为 {train:+.3f}。"
change_text: "留出集上的变化为 {mean:+.3f}，{level:.4g}% 区间为 {low:+.3f} 至 {high:+.3f}：{better} 条上升，{worse} 条下降。训练集上的变化为 {train:+.3f}。"
challengers: [候选, 训练集得分, 提升, 违反否决项次数, "每 1,000 条用例的美元成本", 延迟（毫秒）]
gain_note: 得分范围为 0 到 1。搜索在训练集上调优，因此只有留出集的结果可作为证据。
gain_axis: 相对旧版本的提升
train: 训练集
holdout: 留出集
all: 全部
before: 优化前
after: 优化后
vetoes: 否决项
vetoes_note: 必须遵守的规则。数字为违反该规则的用例数。
breach: "否决项 {veto} 在{split}上被违反 {violations} 条，旧版本为 {baseline} 条。"
metrics: 指标
slices: 各分组得分
score: 得分
pass_rate: 通过率
cases: 用例数
errors: 出错数
changes: 改动内容
prompt: 完整提示词
search: 搜索过程
search_note: 被淘汰的方案只跑了部分用例，得分仅供参考。标记越大，跑过的用例越多。
calls_chart: 得分与调用次数
cost_chart: 得分与成本
calls_axis: 模型调用次数
usd_axis: 每千条用例的费用（美元）
tokens_axis: 每条用例的 token 数
train_score: 训练集得分
best: 当前最佳
dropped: 已淘汰
agent: 智能体
diagnosis: 训练集用例仍然失败的原因
count: "{0} 条用例"
where:
  prompt: 问题可能在提示词
  knowledge: 问题可能在知识库：所需的事实从未被检索到
  rule_or_tool: 问题可能在规则或工具：调用失败，或任何提示词都未改变结果
  case: 问题也许在用例本身：所有方案都给出了同一个不同的答案
listing: 修复与退步的用例
kinds: {broken: 退步, failing: 失败, fixed: 已修复}
find: 查找文本
kind: 类别
split: 数据集
in_all: 训练集与留出集合计
showing: 已显示
omitted: "另有 {0} 条用例未列出。"
input: 输入
expected: 期望
transcript: 对话记录
spent: "模型调用 {calls:,} 次"
run: 运行
