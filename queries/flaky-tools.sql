-- Tools that fail: how often, and how often the same call worked later in the session
WITH tried AS (
    SELECT *, max(position) FILTER (NOT failed) OVER (PARTITION BY service, session_id, name, arguments) AS last_success
    FROM tool_calls JOIN (SELECT trace_id, weight FROM traces) USING (trace_id)
    WHERE (service, session_id) IN (FROM production)
)
SELECT
    service, name AS tool, count(*) AS calls,
    count(*) FILTER (failed) AS failures,
    round(sum(weight * failed::INT) / sum(weight) FILTER (failed IS NOT NULL), 6) AS failure_rate,
    count(*) FILTER (failed AND arguments IS NOT NULL AND last_success > position) AS worked_on_retry,
    count(*) FILTER (failed IS NULL) AS outcome_unknown
FROM tried
GROUP BY service, name
HAVING failures > 0
ORDER BY failure_rate DESC, failures DESC, service, tool
