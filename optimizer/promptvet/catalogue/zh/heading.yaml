objective: '目标值'
score: '得分'
pass_rate: '通过率'
violations_of: '否决项 {name}：违反数'
judges_differ: '裁判对 {name} 有分歧'
cases: '用例数'
before: '之前'
after: '之后'
train_before: "训练集\n改动前"
train_after: "训练集\n改动后"
holdout_before: "留出集\n改动前"
holdout_after: "留出集\n改动后"
baseline: "基线\n训练集"
confusion: '期望 ↓  实际 →'
trial: '试验'
proposer: '提议器'
model: '模型'
worth: '训练集上的贡献'
piece: '片段'
usd: '每千条（美元）'
tokens: 'token 数'
latency: '延迟'
challenger: "挑战方案\n训练集"
gain: '提升'
violations: "违反\n否决项"
errors: '出错'
usd_per_1000: "每千条\n美元"
tokens_per_1000: "每千条\ntoken 数"
run: "运行\n版本、结果"
rows: '行数'
kappa: 'kappa 系数'
right_in_orders: '判对：原顺序、交换后、两者都对'
consistent: '两种顺序下结论相同'
bias_position: '偏向排在前面的回答'
bias_length: '偏向注水的回答'
bias_format: '偏向 Markdown 格式'
bias_self_preference: '偏向自己模型的回答'
kind_yes_or_no: '是非判断'
kind_score: '打分'
kind_pairs: '成对比较'
count: '用例'
