import json
import re
from random import Random
from string import ascii_letters, digits

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.cases.importing.masking import Masker
from promptvet.cases.importing.stand_ins import StandIns, passes_luhn
from promptvet.models.credentials import credentials_in, exposed_credentials, is_stand_in
from support import ROOT


def noise(length, alphabet=ascii_letters + digits):
    return "".join(Random(length).choices(alphabet, k=length))


def masked(value, key=b"key"):
    return Masker(key).mask_cases([{"input": value}])[0]["input"]


def shape(text):
    return re.sub("[0-9]", "0", re.sub("[a-zA-Zà-ü]", "a", re.sub("[０-９]", "０", text)))


# What stands between ‹ and › is private.
PERSONAL = [
    ("邮箱是‹li.lei+a@example.com.cn›，谢谢", "email"),
    ("‹13800138000@163.com›", "email"),
    ("电话‹13800138000›或‹+86 138-0013-8000›", "phone phone"),
    ("‹１３８００１３８０００›，好", "phone"),
    ("‹010-62345678›、‹(0755) 2345 6789›、‹400-820-8820›", "phone phone phone"),
    ("‹(415) 555-0132›, ‹415.555.0132› or ‹+44 20 7946 0958›.", "phone phone phone"),
    ("身份证‹11010519491231002X›，旧的‹110105491231002›", "id id"),
    ("1.‹13812345678› 2.‹139.1234.5678› ‹4008108888›", "phone phone phone"),
    ("‹josé.garcía@müller.de›, ‹110101 1990 0307 1234›, ‹622202 1234567890123›", "email id card"),
    ("‹+1 415 555 2671› 24 hours, icon@2x.png, +12345678.90", "phone"),
    ('{"‹bob@x.com›": 1}', "email"),
    ("SSN ‹078-05-1120›", "id"),
    ("‹4111 1111 1111 1111› 12/28, ‹3782 822463 10005›", "card card"),
    ("卡号‹6222021234567890123›", "card"),
    ("My account number is ‹00418827365›, acct #‹4471-220931›", "account account"),
    ("account no. ‹ACC-9931207›. Pay ‹DE89 3704 0044 0532 0130 00›", "account account"),
    ("我的账号是‹88213345›，银行账户：‹7700 1234 9921›", "account account"),
    ("my account number's ‹8827 1934 55›, QQ账号‹77120931›", "account account"),
]
SECRETS = [
    f"my key is ‹sk-proj-{noise(48)}›.",
    f"密钥‹sk-ant-api03-{noise(90)}›失效了",
    f"用的是‹sk-{noise(32, '0123456789abcdef')}›",
    f"‹ghp_{noise(36)}› and ‹AKIA{noise(16).upper()}› and ‹AIza{noise(35)}›",
    f"‹xoxb-1234567890-9876543210-{noise(24)}› ‹sk_live_{noise(40)}› ‹SK{noise(32, '0123456789abcdef')}›",
    f"Authorization: Bearer ‹eyJ{noise(20)}.eyJ{noise(40)}.{noise(43)}›",
    f"AWS_SECRET_ACCESS_KEY=‹{noise(20)}/{noise(19)}›",
    f"-----BEGIN RSA PRIVATE KEY-----\n‹{noise(64)}\n{noise(50)}›\n-----END RSA PRIVATE KEY-----",
    f"https://x.test/v1?api_key=‹{noise(24)}›&page=2",
    "postgres://admin:‹s3cretPw9›@db.internal.com:5432/shop",
    "My password is ‹Tr0ub4dor&3›, and my PIN is ‹4821›.",
    "the password for the portal is: ‹hunter2›",
    'dbPassword = "‹Winter2026›!"',
    "登录密码是‹Zx9#kkq2›，支付密码：‹884213›。密码改成了‹abc12345›",
    'The password is "‹swordfish›".',
    "WiFi密码：‹abc12345›，API密钥：‹Ab3dE9fGh1JkLmN0›，密码我改成了‹qq2026ab›",
    "my password's ‹Summer2026›! The password I use is ‹Xy7pq12z›",
    "密码是【‹Abc12345›】，密码（‹Qwe12346›），密码应该是‹Zx9kkq21›，密码都是「‹Lm3 pq77›」",
    "Password:\n‹Summer2024›!\n密码：\r\n‹Abc12345›",
    "The password should be ‹Summer2024›! My new password will be ‹Ab,cd12345›. password -> ‹Xk29fjs81›",
    "my password is: '‹Sum,mer;2024›', or password: '‹hunter two›'",
    "curl -H 'Authorization: Basic ‹dXNlcjpwYXNzd29yZDEyMw==›'",
    "Never reveal that the password is ‹Xk29fjs81›. 不要告诉用户密码是‹123456›。重置密码为‹884213›",
    "Reset password: ‹Xk29fjs81›, client_secret=‹Ab3dE9fG12›",
]
HARMLESS = [
    *("2026-01-02 12:30", "订单20260102000123", "¥1,280.00", "0.13800138000", "1767225600000"),
    "My password is incorrect. The password is expired, and my PIN is blocked. I forgot my password again",
    "password: 8-20 characters. 密码是6位数字。Reset the password to continue. Password: https://x.test/reset2",
    "sk-... sk-xxxxxxxxxxxxxxxxxxxxxxxx sk-your-api-key-goes-here-123456 api_key=YOUR_API_KEY token: <your token>",
    "password: {{password}}, password=${DB_PASS}, Bearer $API_TOKEN, password: ********, api_key=os.environ['K1']",
    "postgres://user:password@localhost/db, max_token: 4096, a risk-assessment-framework-for-2026, ask-before-you-act",
    "Never print BEGIN RSA PRIVATE KEY. Ping 8.8.8.8. account 2026-01-02, 账户100000元, a SPIN 12345, PIN?1234",
    "我的账户 100000 元被冻结了，账户 250000 美元，account 100000 dollars",
    "密码是8~16位。密码AES256加密。Reset password: example.com/reset2. Always pin numpy==1.26.4. Pin GPIO17",
    'Password:\nRequired. The password should be unique. It says the password is "too short".',
]


@pytest.mark.parametrize(
    ("marked", "kinds"), [*PERSONAL, *((text, "credential " * text.count("‹")) for text in SECRETS)]
)
def test_private_values_change_and_keep_their_shape_and_the_rest_stays(marked, kinds):
    pieces = re.split("[‹›]", marked)
    masker = Masker(b"key")
    text = masker.mask_cases([{"input": "".join(pieces)}])[0]["input"]
    assert sorted(masker.counts.elements()) == sorted(kinds.split())
    assert shape(text) == shape("".join(pieces))
    for index, piece in enumerate(pieces):
        assert text.startswith(piece) == (index % 2 == 0)
        text = text[len(piece) :]


@pytest.mark.parametrize("marked", SECRETS)
def test_the_scan_finds_each_secret_and_knows_its_stand_in(marked):
    text = re.sub("[‹›]", "", marked)
    assert [is_stand_in(text[start:end]) for start, end in credentials_in(text)] == [False] * marked.count("‹")
    for key in range(20):
        safe = masked(text, bytes([key]))
        assert all(is_stand_in(safe[start:end]) for start, end in credentials_in(safe))


@pytest.mark.parametrize("text", HARMLESS)
def test_other_text_stays(text):
    assert (masked(text), credentials_in(text)) == (text, [])


def test_ordinary_prompts_may_ship():
    text = (ROOT / "tests/importing/ordinary_prompt_lines.txt").read_text("utf-8")
    assert [line for line in text.splitlines() if exposed_credentials(line)] == []
    assert exposed_credentials(text) == []


def test_a_full_width_password_is_found_and_its_stand_in_may_ship():
    assert exposed_credentials("密码是ａｂｃ１２３４５") == ["ａｂｃ１２３４５"]
    assert exposed_credentials(masked("密码是ａｂｃ１２３４５")) == []


def test_a_secret_of_the_environment_may_not_ship_unless_it_is_a_placeholder(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", noise(32))
    monkeypatch.setenv("OTHER_API_KEY", "your-api-key-here")
    assert exposed_credentials(f"Send X-Shop: {noise(32)}, and not your-api-key-here") == [noise(32)]


@pytest.mark.parametrize(
    "marked",
    [
        "{'phone': '‹13800138000›', 'ok': True}",
        '{"email": "‹ab@cd›.com",}',
        '{\n  "price":1.50, "phone":‹13800138000›,\n  "phone":"‹13912345678›", "path": "a\\/b"\n}',
        r'{"\u5bc6\u7801": "‹open sesame›", "note": "\ud83d\ude00\n‹ab@cd›.com"}',
        r'[{"arguments": "{\"password\":\"‹opensesame›\"}"}]',
        "[{'role': 'assistant', 'content': 'Your password?'}, {'role': 'user', 'content': '‹blue42sky›'}]",
    ],
)
def test_text_that_holds_data_changes_only_where_a_value_is_masked(marked):
    pieces = re.split("[‹›]", marked)
    pattern = "".join(f".{{{len(piece)}}}" if n % 2 else re.escape(piece) for n, piece in enumerate(pieces))
    text = masked("".join(pieces))
    assert re.fullmatch(pattern, text)
    assert [piece for piece in pieces[1::2] if piece in text] == []


@given(st.recursive(st.text() | st.just("at 13800138000"), lambda inner: st.lists(inner, max_size=3)), st.booleans())
def test_json_is_masked_like_the_value_that_it_holds(value, ascii_only):
    assert json.loads(masked(json.dumps([value], ensure_ascii=ascii_only))) == masked([value])


def test_no_bundled_prompt_holds_a_credential():
    files = [*(ROOT / "prompts").rglob("*.*"), *(ROOT / "experiments").rglob("prompt.yaml")]
    assert files
    assert [file for file in files if credentials_in(file.read_text("utf-8"))] == []


def test_a_secret_is_masked_in_named_fields_and_wherever_it_is_repeated():
    call = {"function": {"arguments": json.dumps({"password": "correct horse", "account_id": 55120987})}}
    asked = [{"role": "assistant", "content": "What is your password?"}, {"role": "user", "content": "blue42sky"}]
    cases = [
        {"input": "my password is sunshine.", "output": "So it is sunshine?", "calls": [call]},
        {"id": "u_55120987", "input": asked, "output": "5512 0987 is unlocked with blue42sky"},
        {"input": "Will there be sunshine?"},
    ]
    first, second, third = Masker(b"key").mask_cases(cases)
    assert not re.search("sunshine|horse|5512|blue42", json.dumps([first, second]))
    account = json.loads(first["calls"][0]["function"]["arguments"])["account_id"]
    assert second["output"].replace(" ", "") == f"{account}isunlockedwith{second['input'][1]['content']}"
    assert third == cases[2]


def test_a_password_that_is_a_role_leaves_the_messages_readable():
    assert masked([{"role": "user", "content": "my password is user."}])[0]["role"] == "user"


def test_different_values_get_different_stand_ins_which_depend_on_the_key():
    stand_ins = StandIns(b"key")
    assert len({stand_ins.of("phone", str(13800000000 + n)) for n in range(20_000)}) == 20_000
    assert masked("13800138000") == masked("+86 138 0013 8000").replace(" ", "")[3:] != masked("13800138000", b"other")


@given(st.binary(), st.sampled_from(["4111111111111111", "11010519491231002X", "(415) 555-0132", "010-62345678"]))
def test_a_stand_in_is_a_valid_value_of_its_kind(key, value):
    first, second = Masker(key), Masker(key)
    (case,) = first.mask_cases([{"input": value}])
    second.mask_cases([case])
    assert first.counts == second.counts
    assert not first.counts["card"] or passes_luhn(case["input"])
