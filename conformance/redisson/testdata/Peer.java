import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import org.redisson.Redisson;
import org.redisson.api.RBucket;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;

/**
 * A Java service that uses Redisson's locks as it is told.
 *
 * <p>Arguments: lockWatchdogTimeout in milliseconds, then one server's URL or a cluster's several.
 * A request is a line of tab-separated fields: id, thread, verb, two arguments, the kind of lock,
 * its names. The reply is the id and a result, or "!" and an exception. The program ends with its
 * input.
 */
public final class Peer {
  private static RedissonClient redisson;
  private static final Map<String, Actor> actors = new ConcurrentHashMap<>();

  /** Redisson's owners are threads, so each name in a request has one to itself. */
  private static final class Actor {
    volatile Thread thread;
    volatile boolean stopped;
    long workMillis;
    final ExecutorService inbox = Executors.newSingleThreadExecutor(task -> thread = new Thread(task));
  }

  public static void main(String[] args) throws Exception {
    // Apart from the watchdog, only pool sizes differ from the defaults.
    Config config = new Config();
    config.setLockWatchdogTimeout(Long.parseLong(args[0]));
    config.setNettyThreads(4);
    if (args.length == 2) {
      config.useSingleServer().setAddress(args[1]).setConnectionMinimumIdleSize(2);
    } else {
      config.useClusterServers()
          .addNodeAddress(Arrays.copyOfRange(args, 1, args.length))
          .setMasterConnectionMinimumIdleSize(2)
          .setSlaveConnectionMinimumIdleSize(2);
    }
    // Redisson 3.49 takes its timer's tick from a random delay, and once in a hundred starts that is 0.
    while (redisson == null) {
      try {
        redisson = Redisson.create(config);
      } catch (IllegalArgumentException e) {
        if (!String.valueOf(e.getMessage()).startsWith("tickDuration")) {
          throw e;
        }
      }
    }

    BufferedReader in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = in.readLine()) != null; ) {
      String[] request = line.split("\t", -1);
      Actor actor = actors.computeIfAbsent(request[1], name -> new Actor());
      switch (request[2]) {
        case "parked":
          reply(request[0], parked(actor.thread));
          break;
        case "stop":
          reply(request[0], actor.stopped = true);
          break;
        default:
          actor.inbox.execute(() -> {
            try {
              reply(request[0], run(actor, request[2], request[3], request[4], lock(request)));
            } catch (Throwable e) {
              reply(request[0], "!" + e.toString().replace('\n', ' '));
            }
          });
      }
    }
    Runtime.getRuntime().halt(0);
  }

  private static void reply(String id, Object result) {
    System.out.println(id + "\t" + result);
  }

  private static RLock lock(String[] request) {
    switch (request[5]) {
      case "mutex":
        return redisson.getLock(request[6]);
      case "read":
        return redisson.getReadWriteLock(request[6]).readLock();
      case "write":
        return redisson.getReadWriteLock(request[6]).writeLock();
      case "multi":
        return redisson.getMultiLock(
            Arrays.stream(request, 6, request.length).map(redisson::getLock).toArray(RLock[]::new));
      default:
        throw new IllegalArgumentException(request[5]);
    }
  }

  private static Object run(Actor actor, String verb, String a, String b, RLock lock) throws Exception {
    switch (verb) {
      case "tryLock":
        return lock.tryLock(Long.parseLong(a), Long.parseLong(b), TimeUnit.MILLISECONDS);
      case "tryLockAs":
        return lock.tryLockAsync(Long.parseLong(a)).toCompletableFuture().get();
      case "unlock":
        lock.unlock();
        return true;
      case "forceUnlock":
        return lock.forceUnlock();
      case "isLocked":
        return lock.isLocked();
      case "holdCount":
        return lock.getHoldCount();
      case "owner":
        return redisson.getId() + ":" + Thread.currentThread().getId();
      case "store":
        return store(a, b);
      case "pace":
        return actor.workMillis = Long.parseLong(a);
      case "increment":
        return increment(actor, lock, a, b);
      case "observe":
        return observe(actor, lock, a);
      default:
        throw new IllegalArgumentException(verb);
    }
  }

  /** Puts something that is not a lock under a name. */
  private static boolean store(String object, String name) {
    switch (object) {
      case "map":
        return redisson.getMap(name, StringCodec.INSTANCE).fastPut("mode", "read");
      case "bucket":
        redisson.getBucket(name, StringCodec.INSTANCE).set("cached");
        return true;
      case "semaphore":
        return redisson.getSemaphore(name).trySetPermits(3);
      default:
        throw new IllegalArgumentException(object);
    }
  }

  /** Whether the thread has made its last attempt, and sleeps until a message or the lock's TTL. */
  private static boolean parked(Thread thread) {
    if (thread == null) {
      return false;
    }
    StackTraceElement[] stack = thread.getStackTrace();
    for (int i = 1; i < stack.length; i++) {
      if (stack[i - 1].getClassName().equals(Semaphore.class.getName())
          && stack[i].getClassName().equals("org.redisson.RedissonLock")) {
        return thread.getState() == Thread.State.TIMED_WAITING;
      }
    }
    return false;
  }

  /** Adds to a counter that only the lock protects, logs each turn, and returns their number. */
  private static int increment(Actor actor, RLock lock, String counterKey, String logKey)
      throws InterruptedException {
    RBucket<String> counter = redisson.getBucket(counterKey, StringCodec.INSTANCE);
    int turns = 0;
    for (; !actor.stopped; turns++) {
      lock.lock();
      try {
        long count = Long.parseLong(counter.get());
        if (actor.workMillis > 0) {
          Thread.sleep(actor.workMillis);
        }
        counter.set(Long.toString(count + 1));
        redisson.getList(logKey, StringCodec.INSTANCE).add("J");
      } finally {
        lock.unlock();
      }
    }
    return turns;
  }

  /** Fails if the counter changes under the lock. Returns the number of turns. */
  private static int observe(Actor actor, RLock lock, String counterKey) throws InterruptedException {
    RBucket<String> counter = redisson.getBucket(counterKey, StringCodec.INSTANCE);
    int turns = 0;
    do {
      lock.lock();
      try {
        String before = counter.get();
        Thread.sleep(2);
        if (!before.equals(counter.get())) {
          throw new IllegalStateException("a writer got in beside a reader");
        }
      } finally {
        lock.unlock();
      }
      turns++;
      Thread.sleep(20);
    } while (!actor.stopped);
    return turns;
  }
}
