- role: system
  content: >-
    把用户的请求分到一个队列：日程、出行、娱乐、资料、人工。只回答队列的名称。
- role: user
  content: "请求：“{{input}}”\n只回答队列的名称。"
