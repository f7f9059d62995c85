package sidelight.client;

import static java.nio.charset.StandardCharsets.UTF_16;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;
import static sidelight.client.FakeServer.CUT;
import static sidelight.client.FakeServer.answer;
import static sidelight.client.FakeServer.stream;

import com.google.gson.JsonObject;
import com.sun.net.httpserver.HttpHandler;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import javax.net.ssl.SSLContext;
import org.junit.After;
import org.junit.Rule;
import org.junit.Test;
import org.junit.function.ThrowingRunnable;
import org.junit.rules.TemporaryFolder;
import org.junit.rules.Timeout;

/** The client against scripted servers on loopback. */
public final class SidelightTest {
  private static final Map<String, ?> NONE = Map.of();
  private static final String OUTCOME =
      "'outcome': {'cause': 'CAUSE_SIGNAL', 'failed': true, 'summary': 'No.'}";
  private static final String RESULT =
      "{" + OUTCOME + ", 'stdout': {'data': '/wA=', 'offset': '0', 'complete': true}, 'complete': true}";
  private static final String GAP = "'gap': {'offset': '1', 'reason': 'ROTATED'}";
  private static final String END = "'end': {'reason': 'RUN_ENDED'}";
  private static final String STOPPING =
      "event: error\ndata: {'error': {'code': 'UNAVAILABLE', 'message': 'stopping'}}\n\n";

  @Rule public final Timeout timeout = Timeout.seconds(30);
  @Rule public final TemporaryFolder folder = new TemporaryFolder();
  private final List<FakeServer> servers = new ArrayList<>();
  private FakeServer server;

  @After
  public void stopServers() {
    servers.forEach(FakeServer::stop);
  }

  @Test
  public void aResultHasTheOutcomeAndTheBytes() throws IOException {
    Result result = at(answer(200, RESULT)).build().result("f", "a b&c").join();
    assertEquals("CAUSE_SIGNAL true No.", result.cause() + " " + result.failed() + " " + result.summary());
    assertArrayEquals(new byte[] {-1, 0}, result.stdout());
    assertArrayEquals(new byte[0], result.stderr());
    assertTrue(server.query(0).containsAll(Set.of("framework=f", "task=a b&c")));
  }

  @Test
  public void aResultNeverGivesAPartOfAFileForTheWhole() throws IOException {
    String tails = "'stdout': {'offset': '9', 'complete': true}, 'stderr': {'complete': false}";
    var client = at(answer(200, "{" + OUTCOME + ", " + tails + ", 'missing': ['It was rotated.']}")).build();
    Result result = client.result("f", "t").join();
    fails("OUT_OF_RANGE", "longer than tail_bytes", result::stdout);
    fails("DATA_LOSS", "It was rotated.", result::stderr);
  }

  @Test
  public void aTaskThatHasNotEndedHasNoResult() throws IOException {
    var client = at(answer(200, "{'complete': false, 'missing': ['The agent is silent.']}")).build();
    fails("DEADLINE_EXCEEDED", "The agent is silent.", () -> client.result("f", "t").join());
    fails("DEADLINE_EXCEEDED", "give a longer wait", () -> client.result("f", "t").join());
    fails("INVALID_ARGUMENT", "give a TaskStatus", () -> client.result("f", List.of()));
  }

  @Test
  public void aResultMayTakeItsWaitButAHungCallIsTriedAgain() throws IOException {
    var builder = at(answer(200, 20_000), answer(200, 600, RESULT));
    builder.silence = Duration.ofMillis(300);
    assertTrue(builder.build().result("f", "t", Duration.ofMillis(1500), NONE).join().failed());
    assertEquals(2, server.requests.size());
  }

  @Test
  public void aCancelledResultIsNotRetried() throws IOException {
    var result = at(refusal(503, "UNAVAILABLE")).build().result("f", "t");
    while (server.requests.isEmpty()) {
      FakeServer.pause(10);
    }
    result.cancel(true);
    FakeServer.pause(200);
    int before = server.requests.size();
    FakeServer.pause(800);
    assertEquals(before, server.requests.size());
  }

  @Test
  public void itMovesToAnAddressThatAnswersAndStaysThere() throws IOException {
    FakeServer away = serve(refusal(503, "UNAVAILABLE"));
    FakeServer good = serve(answer(200, "{'n': 1}"));
    try (var closed = new Socket()) {
      closed.bind(new InetSocketAddress("127.0.0.1", 0));
      var client = Sidelight.at("127.0.0.1:" + closed.getLocalPort() + ", " + away.url(), good.url() + "/a/")
          .retryFor(Duration.ZERO).build();
      assertEquals(1, client.get("/v1/runs", NONE).get("n").getAsInt());
      assertEquals(1, client.get("/v1/runs", NONE).get("n").getAsInt());
    }
    assertEquals(1, away.requests.size());
    assertEquals("/a/v1/runs", good.requests.get(1).getRequestURI().getPath());
  }

  @Test
  public void onlyPassingFailuresAreRetried() throws IOException {
    HttpHandler[] replies = {
      refusal(429, "RESOURCE_EXHAUSTED"), answer(502, "<html>"), answer(200, CUT), refusal(404, "NOT_FOUND")
    };
    fails("NOT_FOUND", "its words", () -> at(replies).build().usage(NONE));
    assertEquals(4, server.requests.size());
    fails("NOT_FOUND", "its words", () -> at(replies[0], replies[1], replies[3]).build().events(NONE));
    assertEquals(3, server.requests.size());
  }

  @Test
  public void retriesEndAndNameTheLastFailure() throws IOException {
    var client = at(refusal(503, "UNAVAILABLE")).retryFor(Duration.ofMillis(300)).build();
    fails("UNAVAILABLE", server.url() + ": its words", () -> client.usage(NONE));
    assertTrue(server.requests.size() >= 2 && server.requests.size() <= 5);
  }

  @Test
  public void anotherKindOfServerIsNamedAsSuch() throws IOException {
    var client = at(answer(200, "<html>")).build();
    fails("UNKNOWN", "check the address", () -> client.usage(NONE));
    fails("UNKNOWN", "check the address", () -> client.events(NONE));
  }

  @Test
  public void aTokenDoesNotFollowARedirect() throws IOException {
    FakeServer other = serve(answer(200, "{}"));
    var client = at(exchange -> {
      exchange.getResponseHeaders().set("Location", other.url());
      answer(307).handle(exchange);
    }).token("secret").build();
    fails("UNKNOWN", "redirects", () -> client.usage(NONE));
    fails("UNKNOWN", "redirects", () -> client.events(NONE));
    assertEquals(List.of("Bearer secret", "Bearer secret"), server.sent("Authorization"));
    assertEquals(List.of(), other.requests);
  }

  @Test
  public void aTokenFileIsReadForEachCallAndNeverQuoted() throws IOException {
    Path file = Files.writeString(folder.newFile().toPath(), "\uFEFF# ours\r\none \r\n");
    var client = at(answer(200, "{}")).tokenFile(file).build();
    client.get("/v1/runs", NONE);
    Files.write(file, "two\n".getBytes(UTF_16));
    client.get("/v1/runs", NONE);
    Files.writeString(file, "secret\nsecret\n");
    assertFalse(fails("INVALID_ARGUMENT", file.toString(), () -> client.usage(NONE)).contains("secret"));
    assertEquals(List.of("Bearer one", "Bearer two"), server.sent("Authorization"));
  }

  @Test
  public void badSettingsAreRefusedAtOnce() {
    for (String bad : List.of("", "ftp://localhost", "localhost:x", "http://u:p@localhost", "local host")) {
      fails("INVALID_ARGUMENT", "write it like", () -> Sidelight.at(bad));
    }
    var tls = Sidelight.at("https://localhost");
    fails("INVALID_ARGUMENT", "check the path", () -> tls.tokenFile(Path.of(folder.getRoot() + "/none")));
    fails("INVALID_ARGUMENT", "give a PEM file", () -> tls.caFile(folder.newFile().toPath()));
    var plain = Sidelight.at("localhost");
    fails("INVALID_ARGUMENT", "https://", () -> plain.sslContext(SSLContext.getDefault()));
  }

  @Test
  public void usageJoinsItsPagesUnlessASizeIsGiven() throws IOException {
    HttpHandler first = answer(200, "{'rows': [1], 'next_page_token': 'p'}");
    var client = at(first, answer(200, "{'rows': [2], 'next_page_token': ''}"), first).build();
    var query = Map.of("app", List.of("a", "b"), "since", Instant.EPOCH, "window", Duration.ofSeconds(30));
    assertEquals("[1,2]", client.usage(query).get("rows").toString());
    assertEquals(
        Set.of("app=a", "app=b", "since=1970-01-01T00:00:00Z", "window=30.0", "page_token=p"),
        server.query(1));
    assertEquals("[1]", client.usage(Map.of("page_size", 1)).get("rows").toString());
  }

  @Test
  public void outputResumesAfterTheLastWholeEventHoweverItBroke() throws IOException {
    String second = event(2, data("b"));
    var builder = at(
        stream(event(1, data("a")), second.substring(0, second.length() - 1), CUT),
        stream(second.substring(0, 9), second.substring(9), ":\n\n", STOPPING),
        stream(event(3, data("c"))),
        stream(event(4, data("d")), 20_000),
        stream(event(4, END)));
    builder.silence = Duration.ofSeconds(1);
    assertEquals("abcd", text(builder.build().output("f", "t", NONE)));
    assertEquals(List.of("null", "1", "2", "3", "4"), server.sent("Last-Event-ID"));
  }

  @Test
  public void aStreamThatMakesNoProgressIsGivenUp() throws IOException {
    var client = at(stream(event(1, "'start': {}"), STOPPING)).retryFor(Duration.ofMillis(500)).build();
    fails("UNAVAILABLE", "gave up", () -> text(client.output("f", "t", NONE)));
  }

  @Test
  public void progressOrASteadyConnectionRenewsTheTimeForRetries() throws IOException {
    var replies = new HttpHandler[10];
    for (int n = 0; n < 9; n++) {
      HttpHandler quiet = stream(150, ":\n\n", n == 6 ? STOPPING : "");
      replies[n] = n < 6 ? stream(event(n, data("a")), STOPPING) : quiet;
    }
    replies[9] = stream(event(5, END));
    assertEquals("aaaaaa", text(at(replies).retryFor(Duration.ofMillis(100)).build().output("f", "t", NONE)));
  }

  @Test
  public void aStreamThatIsKeptAliveAndAlwaysRefusedIsGivenUp() throws IOException {
    HttpHandler refused = stream(150, ":\n\n", STOPPING);
    var builder = at(refused, refused, refused, refused, refused, stream(event(1, END)));
    var client = builder.retryFor(Duration.ofMillis(100)).build();
    fails("UNAVAILABLE", "gave up", () -> text(client.output("f", "t", NONE)));
  }

  @Test
  public void aQuietStreamOutlivesAProxyThatLimitsConnections() throws IOException {
    HttpHandler quiet = stream(250, ":\n\n");
    var builder = at(quiet, quiet, quiet, quiet, quiet, quiet, stream(event(1, END)));
    builder.silence = Duration.ofSeconds(1);
    assertEquals("", text(builder.retryFor(Duration.ofSeconds(1)).build().output("f", "t", NONE)));
  }

  @Test
  public void aGapIsAFailureUnlessItIsTaken() throws IOException {
    var client =
        at(stream(cursor(0), event(1, data("a")), event(2, GAP), event(3, data("b")), event(4, END))).build();
    fails("DATA_LOSS", "offset 1 (ROTATED)", () -> text(client.output("f", "t", NONE)));
    fails("DATA_LOSS", "offset 1 (ROTATED)", () -> text(client.subscribe(NONE).map(Chunk::data)));
    var gaps = new ArrayList<JsonObject>();
    assertEquals("ab", text(client.output("f", "t", NONE, gaps::add)));
    var chunks = client.subscribe(Map.of("catch_up_only", true), gaps::add)
        .map(one -> one.cursor() + new String(one.data(), UTF_8) + (one.end().isPresent() ? "." : ""));
    assertEquals("1a 3b 4.", chunks.collect(Collectors.joining(" ")));
    assertEquals(2, gaps.size());
  }

  @Test
  public void aTaskThatWasNeverSeenIsNotOneThatPrintedNothing() throws IOException {
    var client = at(
        stream("data: {'end': {'reason': 'NEVER_LAUNCHED'}}\n\n"),
        stream("data: {'end': {'reason': 'NEVER_SEEN'}}\n\n")).build();
    assertEquals("", text(client.output("f", "t", NONE)));
    fails("NOT_FOUND", "check the ids", () -> text(client.output("f", "t", NONE)));
  }

  @Test
  public void aSearchThatIsCutBetweenEventsGoesOn() throws IOException {
    var client =
        at(stream(cursor(0), event(1, data("a")), CUT), stream(cursor(1), event(2, data("b")))).build();
    assertEquals("ab", text(client.subscribe(Map.of("catch_up_only", true)).map(Chunk::data)));
  }

  @Test
  public void eventsStartWithTheCallAndResumeAtABareCursor() throws IOException {
    var client = at(stream(cursor(0), cursor(7)), stream(cursor(7), event(8, "'event': {}"))).build();
    try (var events = client.events(NONE)) {
      assertEquals(1, server.requests.size());
      assertEquals("8", events.iterator().next().get("cursor").getAsString());
    }
    assertEquals(List.of("null", "7"), server.sent("Last-Event-ID"));
  }

  @Test
  public void anotherThreadCanEndAStreamThatWaits() throws IOException {
    var events = at(stream(cursor(0), 60_000)).build().events(NONE);
    CompletableFuture.delayedExecutor(100, TimeUnit.MILLISECONDS).execute(events::close);
    assertEquals(List.of(), events.collect(Collectors.toList()));
    assertEquals(1, server.requests.size());
  }

  private FakeServer serve(HttpHandler... replies) throws IOException {
    var started = new FakeServer(replies);
    servers.add(started);
    return started;
  }

  private Sidelight.Builder at(HttpHandler... replies) throws IOException {
    server = serve(replies);
    return Sidelight.at(server.url()).retryFor(Duration.ofSeconds(10));
  }

  private static HttpHandler refusal(int status, String code) {
    return answer(status, "{'error': {'code': '" + code + "', 'message': 'its words'}}\n");
  }

  private static String event(int id, String fields) {
    return "id: " + id + "\ndata: {'cursor': '" + id + "', " + fields + "}\n\n";
  }

  private static String cursor(int id) {
    return "id: " + id + "\ndata: {'cursor': '" + id + "'}\n\n";
  }

  private static String data(String text) {
    return "'data': {'data': '" + Base64.getEncoder().encodeToString(text.getBytes(UTF_8)) + "'}";
  }

  private static String text(Stream<byte[]> parts) {
    return parts.map(part -> new String(part, UTF_8)).collect(Collectors.joining());
  }

  private static String fails(String code, String words, ThrowingRunnable call) {
    Throwable thrown = assertThrows(RuntimeException.class, call);
    var failure = (SidelightException) (thrown instanceof CompletionException ? thrown.getCause() : thrown);
    assertEquals(failure.toString(), code, failure.code());
    assertTrue(failure.toString(), failure.getMessage().contains(words));
    return failure.getMessage();
  }
}
