serving: "审核页面：{link}\n每个决定都会立即保存。按 Ctrl-C 退出。"
wrong_link: 请打开 `promptvet review` 给出的完整链接。每次启动命令，链接都会变。
other_site: 其他网站不能使用本页面。请把链接粘贴到地址栏中打开。
port_in_use: "--port：端口 {port} 已被占用或不允许使用。请换一个端口，或去掉这个选项。"
title: 审核
other_language: English
queues: {drafts: 草稿, imports: 日志用例, suspects: 可疑标签, answers: 待标注回答}
task:
  drafts: 这条用例合理吗？期望的结果对吗？
  imports: 这条用例可以出现在提示词里吗？请先删去姓名、地址等隐私信息
  suspects: 期望答案对吗？
  answers: 你如何评价这条回答？裁判的结论已隐藏
empty:
  drafts: 没有草稿。可以用 `promptvet cases generate` 生成
  imports: 没有等待审核的日志用例
  suspects: 没有可疑的标签。疑点来自搜索，请在运行 `promptvet optimize` 之后再来看
  answers: 没有待标注的回答。如果有指标使用裁判，请运行 `promptvet calibrate FILE --sample 50 --out labels.csv`，再刷新本页
finished: 这一组已全部完成
then:
  drafts: 审核通过且未被任何运行用过的用例，现在可以进入留出集
  imports: 审核通过的用例现在可以被搜索用作示例
  suspects: 下次运行将使用更正后的标签
  answers: 要比较裁判与你的标注，请运行：
go_on: 继续：{queue}
position: 第 {number} 条，共 {count} 条
left: 还剩 {count} 条
withheld: 有 {count} 行属于留出集，不予显示
known_failures: 有 {count} 行不予显示，因为“可疑标签”已透露这些回答没有通过。你可以直接在文件中标注它们
overwritten: 其他程序或标签页撤掉了你对这些用例的决定，它们已回到待办中：{cases}
open_elsewhere: "{files} 似乎正在表格软件中打开。请先关闭，否则在那边保存会覆盖这里的修改"
saving: 正在保存…
saved: 已保存：{what}
undone: 已撤销
actions:
  approve: 通过
  reject: 拒绝
  keep: 保留
  correct: 更正
  edit: 编辑
  take: 采用智能体的回答
  pass: 通过
  fail: 不通过
  solved: 已解决（solved）
  partly: 部分解决（partly solved）
  failed: 未解决（failed）
  first: 回答 1 更好
  second: 回答 2 更好
  tie: 持平
  "1": 很差
  "2": 较差
  "3": 一般
  "4": 较好
  "5": 很好
  undo: 撤销
  back: 上一条
  skip: 下一条
  save_approve: 保存并通过
  save_correct: 保存
  cancel: 取消
  dismiss: 知道了
  use_label: 改用“{close}”
  add_label: 将“{label}”添加为新标签
states: {approve: 已通过, reject: 已拒绝, keep: 已保留, correct: 已更正, labelled: 已标注}
roles:
  input: 输入
  turns: 对话
  expected: 期望答案
  rubric: 评分标准
  context: 上下文
  answer: 智能体的回答
  output: 回答
  output_1: 回答 1
  output_2: 回答 2
speakers: {user: 用户, assistant: 智能体, system: 系统, tool: 工具, expected: 期望}
notes:
  doubt: 复核存疑
  tests: 考查点
  diagnosis: 所有候选方案都给出了同一个回答，且与期望答案不同
  proposer: 提议器怀疑这个标签
  criteria: 评判依据
  inverted: 只有不符合以下描述才算通过
  faithful: 每个说法都有上下文支持才算通过
kinds: {ordinary: 常规, borderline: 边界, out-of-scope: 超出范围, misleading: 误导}
relabel: 或改选其他标签
blank: （空）
in_the_file: 文件中现为：{text}
gone: 文件中已没有这样的用例
held_out_row: 这一行回答的是留出用例，不予显示
errors:
  changed: 未保存。这条用例已在其他程序或标签页中被修改，现在显示的是文件里的最新内容
  replaced: 刚才显示的用例已在其他程序或标签页中被修改或处理。请先看清现在这一条，再做决定
  final: 未保存。这条用例通过审核后已有新的运行，因此不能在这里改判。如需撤回，请直接修改文件
  new_label: 未保存。现有标签中没有“{label}”
  gone: 未保存。这条用例在显示之后已被修改、删除或划入留出集
  gone_while_editing: 未保存。这条用例在显示之后已被修改、删除或划入留出集。你输入的内容仍在下方，请复制需要的部分，再点取消
  changed_since: 未撤销。那条用例之后又被修改过
  nothing_to_undo: 没有可撤销的操作
  not_json: 未保存。这个字段是 JSON，但新内容不是。请检查括号，并使用英文引号
  is_a_source: 未保存。有其他用例派生自这条用例，而它没有 id。请先在文件中给它加上 id
  mistake: 没有做任何改动，原因如下
  disk_full: 未保存。磁盘已满，你的文件没有改动。请腾出空间后重试
  unexpected: 出现了意外错误，详情见终端。请刷新页面，查看哪些内容已保存
  restarted: 未保存。review 命令已重新启动，链接也变了。请打开它新给出的链接
  unreachable: 未保存。review 命令已停止。请重新运行，并打开它给出的链接
