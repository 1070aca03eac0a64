# The first screen
space: ""
"on": {holdout: "{0:,} 条留出用例", train: "{0:,} 条训练用例", all: "{0:,} 条用例"}
score_label: "{0}（旧版本 → 新版本），基于 {1}"
score_label_alone: "{0}（当前版本），基于 {1}"
moves: {better: "{0:,} 条变好", worse: "{0:,} 条变差", failing: "{0:,} 条失败", error: "{0:,} 条出错"}
moves_label: "新版本，共 {0}"
moves_label_alone: "当前版本，共 {0}"
violations_label: "违反 {0} 的用例数，共 {1}"
usd_label: "每千条用例的费用（美元），按 {0}测得"
tokens_label: "每千条用例的 token 数，按 {0}测得"
unknown: 未知
flips: 新版本修复和改坏了什么
flips_alone: 当前版本未通过的指标
flip_columns: [指标, 已修复, 被改坏, 仍未通过]
flip_columns_alone: [指标, 未通过的用例数]
flips_note: "统计范围为 {0}。"
flips_errors: 出错的用例不计在内。
more_metrics: "另有 {0} 项指标未通过或有变化。"
more: 证据、下一步和用例明细见下方 ↓
changes: 改动内容
unset: 未设置
same_prompt: 提示词没有改动。
same_wording: 正文没有改动。
examples: "示例：改动前 {0} 条，改动后 {1} 条"
examples_added: "新增示例：{1} 条"
folded: {same: "{0:,} 个字符未改动", removed: "另删除了 {0:,} 个字符"}
whole: {added: "仅新版本有，{0:,} 个字符", removed: "仅旧版本有，{0:,} 个字符"}
code_changes: 代码
more_files: "其他文件：{0:,} 个"
more_lines: "这份差异另有 {0:,} 行，见 HTML 报告。"
new_prompt: 完整的新提示词
current_prompt: 当前版本
unfold: "展开全部 {0:,} 个字符"

# The verdict
evidence: 证据与下一步
run: 运行
spent: "模型调用 {calls:,} 次"
cached: "（另有 {calls:,} 次命中缓存）"
next: 下一步：
warnings: 警告
other_warnings: 其他警告

# Figures
train: 训练集
holdout: 留出集
all: 全部
before: 改动前
after: 改动后
challengers: 挑战方案
version: 版本
current_version: 当前版本
old_version: 旧版本
challenger_columns: [提升, 违规数, 出错数, 每千条费用, 每千条 token 数, 延迟（毫秒）]
challengers_note: 以上均为训练集上的结果。提升相对于第一行，不含提示词中引用的用例。✓ 表示新版本。
vetoes: 否决项
vetoes_note: 否决项是必须遵守的规则。数字为违反它的用例数，只统计旧版本（改动前）和新版本（改动后）。
vetoes_note_alone: 否决项是必须遵守的规则。数字为违反它的用例数，只统计当前版本。
vetoes_errors: 只有新版本出错的用例，在结论中也按违规计。
unsafe: "未被选中、且比基线更常违反否决项的候选方案：{0} 个"
unsafe_columns: [候选方案, 违规数, 已评分的训练用例数]
metrics: 指标
metrics_alone: 当前版本的指标
errors_note: 在得分和通过率中，出错按 0 分计，旧版本出错则两个版本都按 0 分计。各指标的均值不含出错的用例。
errors_note_alone: 各项均值不含出错的用例。
slices: 各切片得分
more_slices: "网页版报告中还有 {0} 个切片。"
score: 得分
pass_rate: 通过率
usd_per_1000: 每千条用例的费用（美元）
tokens_per_1000: 每千条用例的 token 数
cases: 用例数
errors: 出错数
gain: 提升
gain_text: "在留出集上，新版本比旧版本提升 {mean:+.3f}，{level:.4g}% 区间为 {low:+.3f} 至 {high:+.3f}：{better} 条变好，{worse} 条变差。"
case_by_case: "若不按组合并而逐条计数，留出用例中有 {better} 条上升，{worse} 条下降。"
gain_on_train: "在其提示词未引用的训练用例上为 {:+.3f}。"
gain_despite_veto: 提升再大，也不能抵消对否决项的违反。
gain_note: 得分范围为 0 到 1。新版本是根据训练集选出的，因此只有留出集的结果可作为证据。
gain_axis: 相对旧版本的提升
history: "历次版本：{0}"
history_note: 指标相同的最近几次运行，从早到晚排列。括号内为用例数。各行的用例可能不同，因此不能据此证明有提升。
baseline: 基线
this_run: 本次运行

# The search
learned: 搜索在训练集上的发现
trial: "试验 {0}"
fixed: "修复 {0} 条："
broke: "改坏 {0} 条："
piece_columns: [新增内容, 贡献, 避免的违规数, 训练用例数]
pieces: {rule: 规则, example: 示例}
pieces_note: 贡献是去掉该项后目标值的降幅。
unweighed: '新增的规则和示例中，有 {0} 项没有单独检验过，其中可能有多余的。'
suspects: 提议器怀疑这些期望答案有误
case: "用例 {0}"
search: 各次试验
search_note: 各次试验跑过的用例数可能不同，得分只能粗略比较。标记越大，跑过的用例越多。
calls_chart: 得分与调用次数
cost_chart: 得分与成本
calls_axis: 模型调用次数（含缓存命中）
usd_axis: 每千条用例的费用（美元）
tokens_axis: 每条用例的 token 数
train_score: 训练集得分
best: 当前最佳
dropped: 已淘汰
agent: 智能体
front: 在训练集上，以下试验的得分、成本和速度未被其他试验全面超过
front_columns: [试验, 得分, 用例数, 每千条费用, 每条 token 数, 延迟（毫秒）]
diagnosis: 新版本在训练用例上仍然失败的原因
diagnosis_alone: 当前版本在训练用例上失败的原因
count: "{0} 条用例"
where:
  prompt: 问题可能在提示词
  knowledge: 问题可能在知识库：所需的事实从未被检索到
  rule_or_tool: 问题可能在规则或工具：调用失败，或任何提示词都未改变结果
  case: 问题也许在用例本身：所有方案都给出了同一个不同的答案

# The cases
listing: 用例
listing_note: 有变化或未通过任一指标的用例全部列在这里，违规和变差的排在最前。各项标记和筛选条件都针对新版本。
listing_note_alone: 当前版本未通过任一指标的用例全部列在这里，违规的排在最前。
short_listing: 新版本在各用例上的表现：
hidden: "{count:,} 条留出用例只显示 ID 和得分，不显示内容和切片，这样它们才能继续检验你的下一次修改。`promptvet report {run} --reveal --out report.html` 可以显示内容，但此后的每次 `vet`，以及经你引导或改过提示词的搜索，都会把它们算作训练用例。"
sealed: "{count:,} 条已封存的用例只显示 ID 和得分。持有密钥者可用 `promptvet report {run} --reveal --out report.html` 查看内容；若有否决项被违反，则只显示违反它的用例。显示过的用例此后按训练用例计。"
revealed: "本报告显示了 {count:,} 条留出用例的内容。此后的每次 `vet`，以及设置了 `guidance`、`prompts` 或改过提示词的搜索，都会把它们算作训练用例。"
needs_scripts: "当前环境禁用了脚本，因此无法筛选，且只有前 {0} 条用例可以展开。"
find: 查找文本
controls: {direction: 变化, split: 数据集, metric: 指标, veto: 否决项, slice: 切片, flag: 标记}
reset: 清除筛选
showing: 已显示
directions: {worse: 变差, broken: 新增失败, better: 变好, moved: 指标有变, error: 出错, failing: 失败, flawed: 通过但有指标未达标, passing: 通过}
if_compared: {error: 两个版本都出错, failing: 两个版本都失败}
flags:
  error: 出错
  flaky: 多次尝试结果不一
  truncated: 被截断
  out_of_turns: 达到 max_turns 上限
  generated: 模型生成
  reworded: 回答变了，得分未变
fails: "未通过 {0}"
moved: "{0} 有变化"
veto: "否决项 {0}"
below_pass_mark: 低于及格线
input: 输入
goal: 模拟用户的目标
expected: 期望
attempts: "{attempts} 次尝试中通过 {passes} 次"
attempt: "第 {0} 次尝试"
no_answer: 没有可显示的文本。
speakers: {user: 用户, assistant: 智能体, system: 系统, call: 调用, result: 返回, other: 消息}
workspace: 对工作区的改动
state: 最终状态
data: 数据

# These replace the words above where the claim is "no worse".
if_no_worse:
  moves: {better: "{0:,} 条上升", worse: "{0:,} 条下降", failing: "{0:,} 条失败", error: "{0:,} 条出错"}
  directions: {worse: 下降, better: 上升, moved: 指标有变, error: 出错, failing: 失败, flawed: 通过但有指标未达标, passing: 通过}
  gain_text: "在留出集上，新版本相对旧版本的变化为 {mean:+.3f}，{level:.4g}% 区间为 {low:+.3f} 至 {high:+.3f}：{better} 条上升，{worse} 条下降。"
