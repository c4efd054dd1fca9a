-- The public views. A statement is run when the query names its view; docs/reference/views.md describes the columns.

CREATE MACRO utc(ns) AS make_timestamptz(ns // 1000);
CREATE MACRO elapsed_ms(start_ns, end_ns) AS CASE WHEN end_ns >= start_ns THEN (end_ns - start_ns) / 1e6 END;
CREATE MACRO typed_json(type, value) AS CASE
    WHEN type = 'empty' THEN 'null'
    WHEN type IN ('string', 'bytes') OR (type = 'double' AND value IN ('nan', 'inf', '-inf')) THEN to_json(value)::VARCHAR
    ELSE value END;
CREATE MACRO attributes_json(attributes) AS ('{' || array_to_string(
    list_transform(attributes, lambda a: to_json(a.key)::VARCHAR || ':' || typed_json(a.type, a.value)), ','
) || '}')::JSON;

CREATE VIEW spans AS SELECT
    service, trace_id, span_id, parent_span_id, name, kind,
    utc(start_ns) AS start_time, utc(nullif(end_ns, 0)) AS end_time, elapsed_ms(start_ns, end_ns) AS duration_ms,
    status, status_message, attributes_json(attributes) AS attributes,
    to_json(list_transform(events, lambda e: struct_update(e, attributes := attributes_json(e.attributes)))) AS events,
    to_json(list_transform(links, lambda l: struct_update(l, attributes := attributes_json(l.attributes)))) AS links,
    resource::JSON AS resource, scope_name, origin::JSON AS origin, trace_state, flags,
    dropped_attributes, dropped_events, dropped_links,
    start_ns AS start_time_unix_nano, end_ns AS end_time_unix_nano
FROM stored.spans;

CREATE VIEW logs AS SELECT
    service, trace_id, span_id, event_name, utc(CASE WHEN time_ns > 0 THEN time_ns ELSE observed_ns END) AS time,
    severity_number, severity_text, typed_json(body_type, body)::JSON AS body, attributes_json(attributes) AS attributes,
    resource::JSON AS resource, scope_name, origin::JSON AS origin, flags, dropped_attributes,
    time_ns AS time_unix_nano, observed_ns AS observed_time_unix_nano
FROM stored.logs;

CREATE VIEW sessions AS SELECT
    service, session_id, utc(start_ns) AS start_time, utc(nullif(end_ns, 0)) AS end_time,
    CASE WHEN turns IS NOT NULL THEN elapsed_ms(start_ns, end_ns) END AS duration_ms,
    turns, input_tokens, output_tokens, cached_input_tokens, cost_usd,
    complete, tools_known, weight, run_id, service_version, json_merge_patch(resource, attributes) AS attributes
FROM stored.items WHERE item = 'session';

CREATE VIEW production AS
WITH real AS (SELECT service, session_id FROM stored.items WHERE item = 'session' AND run_id IS NULL)
FROM real WHERE service <> 'spanvet-demo' OR (SELECT bool_and(service = 'spanvet-demo') FROM real);

CREATE VIEW traces AS SELECT
    service, session_id, trace_id, turn, continued, utc(start_ns) AS start_time, utc(nullif(end_ns, 0)) AS end_time,
    elapsed_ms(start_ns, end_ns) AS duration_ms, input, output, failed,
    input_tokens, output_tokens, cached_input_tokens, cost_usd,
    complete, tools_known, weight, run_id, service_version, json_merge_patch(resource, attributes) AS attributes
FROM stored.items WHERE item = 'trace' AND NOT hidden;

CREATE VIEW steps AS SELECT
    service, session_id, trace_id, span_id, turn, step, parent_step, kind, name, agent, utc(start_ns) AS start_time,
    CASE WHEN has_span THEN elapsed_ms(start_ns, end_ns) END AS duration_ms, input, output, failed, error, truncated
FROM stored.items WHERE item = 'step' AND NOT hidden;

CREATE VIEW model_calls AS SELECT
    service, session_id, trace_id, span_id, turn, step, agent, utc(start_ns) AS start_time,
    elapsed_ms(start_ns, end_ns) AS duration_ms, provider, model,
    input_tokens, output_tokens, cached_input_tokens, cache_write_tokens, cost_usd, failed, error
FROM stored.items WHERE item = 'step' AND kind = 'model' AND NOT hidden;

CREATE VIEW tool_calls AS SELECT
    service, session_id, trace_id, span_id, turn, step, position, agent, utc(start_ns) AS start_time,
    CASE WHEN has_span THEN elapsed_ms(start_ns, end_ns) END AS duration_ms,
    name, input::JSON AS arguments, output AS result, failed, error, call_id, parallel, has_span
FROM stored.items WHERE item = 'step' AND kind = 'tool' AND NOT hidden;

CREATE VIEW messages AS SELECT
    service, session_id, trace_id, span_id, turn, message AS position, role,
    CASE WHEN role IN ('system', 'user') THEN input ELSE output END AS content,
    CASE WHEN role = 'tool' THEN name END AS tool
FROM stored.items WHERE message IS NOT NULL;

CREATE VIEW scores AS SELECT
    check_name, check_version, level, layer, service, session_id, trace_id, span_id, step, utc(start_ns) AS start_time,
    status, score, reason, evidence, weight, run_id, case_id, utc(scored_ns) AS scored_at, judge_model, judge_cost_usd
FROM stored.scores
WHERE status IS NOT NULL
    AND (run_id IS NOT NULL OR fingerprint IN (SELECT fingerprint FROM stored.items WHERE item = 'session'));

CREATE VIEW trials AS SELECT
    service, run_id, case_id, trial, case_version, tags, session_id, utc(start_ns) AS start_time, status, error,
    turns[1].input AS input, turns[-1].output AS output, turns[-1].state::JSON AS state, len(turns) AS turns,
    latency_ms, input_tokens, output_tokens, cost_usd
FROM stored.trials QUALIFY batch = max(batch) OVER (PARTITION BY run_id, case_id, trial);

CREATE VIEW runs AS SELECT
    service, run_id, dataset, dataset_version, dataset_path, agent, utc(start_ns) AS start_time, utc(nullif(end_ns, 0)) AS end_time,
    cases, trials_per_case, coalesce(trials, 0) AS trials, coalesce(passed, 0) AS passed, cost_usd,
    git_commit, git_dirty, models, prompt_hash, spanvet_version
FROM (FROM stored.runs QUALIFY batch = max(batch) OVER (PARTITION BY run_id))
LEFT JOIN (
    SELECT run_id, count(status) AS trials, count(*) FILTER (status = 'pass') AS passed,
        CASE WHEN count(cost_usd) = count(*) THEN sum(cost_usd) END AS cost_usd
    FROM (FROM stored.trials QUALIFY batch = max(batch) OVER (PARTITION BY run_id, case_id, trial)) GROUP BY run_id
) USING (run_id);

CREATE VIEW alarms AS SELECT
    service, id, kind, metric, check_name, direction, state,
    utc(began_ns) AS began, utc(raised_ns) AS raised, utc(ended_ns) AS ended,
    "before", "after", origin, causes, follows, summary
FROM stored.alarms;

CREATE VIEW labels AS
WITH seen AS (
    SELECT trace_id, service, session_id, continued OR hidden AS is_inner,
        count(*) FILTER (NOT hidden) OVER (PARTITION BY session_key) AS traces
    FROM stored.items WHERE item = 'trace'
), records AS (
    SELECT *, undoes IS NULL AND label_id NOT IN (SELECT undoes FROM stored.labels WHERE undoes IS NOT NULL) AS stands
    FROM stored.labels
)
SELECT
    coalesce(seen.service, records.service) AS service, coalesce(seen.session_id, records.session_id) AS session_id,
    trace_id, span_id, level, subject, check_name, verdict, note, modes, labeller, utc(labelled_ns) AS labelled_at,
    source, queue, position, fields::JSON AS fields, label_id, undoes,
    stands AND labelled_ns = max(labelled_ns) FILTER (stands) OVER (PARTITION BY check_name, subject, labeller) AS current,
    coalesce(source != 'feedback' AND CASE level
        WHEN 'session' THEN split_part(subject, '/', 2) != traces::VARCHAR WHEN 'trace' THEN is_inner END, false) AS outdated
FROM records LEFT JOIN seen USING (trace_id);
